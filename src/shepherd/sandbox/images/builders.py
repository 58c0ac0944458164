"""Pulling and building, by whichever of buildah, podman and docker works on this host."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from shepherd.errors import ImageError
from shepherd.trace.directory.scan import Progress

NAMES = ("buildah", "podman", "docker")
_LOG_TAIL_BYTES = 1500


class Failed(Exception):
    """A builder failed. The message is the end of what it printed."""


class Builder:
    """One of buildah, podman and docker. The methods block, and end the builder's process if `progress` raises."""

    def __init__(self, name: str, progress: Progress) -> None:
        self.name = name
        self._progress = progress

    def _run(self, stage: str, *words: str) -> str:
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                [self.name, *words],
                stdin=subprocess.DEVNULL,
                stdout=log if stage else output,
                stderr=log,
                start_new_session=True,
            )
            try:
                started, pause = time.monotonic(), 0.005
                while process.poll() is None:
                    pause = min(pause * 1.5, 0.1)
                    time.sleep(pause)
                    self._progress(
                        f"{stage or 'Waiting for ' + self.name}, seconds", int(time.monotonic() - started)
                    )
            finally:
                _terminate(process)
            if process.returncode:
                log_tail = os.pread(log.fileno(), _LOG_TAIL_BYTES, max(0, log.tell() - _LOG_TAIL_BYTES))
                raise Failed(f"{self.name} said:\n{log_tail.decode(errors='replace').strip()}")
            return os.pread(output.fileno(), 4096, 0).decode(errors="replace").strip()

    def check(self) -> None:
        self._run("", "images", "-q")

    def identify(self, reference: str) -> str | None:
        """The id of an image that the builder holds."""
        buildah = ("inspect", "--type=image", "--format={{.FromImageID}}")
        words = buildah if self.name == "buildah" else ("image", "inspect", "--format={{.Id}}")
        try:
            return self._run("", *words, "--", reference).removeprefix("sha256:")
        except Failed:
            return None

    def spellings(self, reference: str) -> list[str]:
        """Docker looks for a short name in its own registry. The others do so only if they are set up to."""
        first, slash, _ = reference.partition("/")
        has_registry = slash and ("." in first or ":" in first or first == "localhost")
        if self.name == "docker" or has_registry:
            return [reference]
        return [reference, f"docker.io/{reference}" if slash else f"docker.io/library/{reference}"]

    def obtain(self, reference: str) -> str:
        """Pull an image unless the builder has it. Returns the name under which it does."""
        if held := next(filter(self.identify, self.spellings(reference)), None):
            return held
        *shorter, last = self.spellings(reference)
        for spelling in shorter:
            with suppress(Failed):
                return self._pull(spelling)
        return self._pull(last)

    def _pull(self, reference: str) -> str:
        self._run(f"Pulling {reference}", "pull", "--", reference)
        return reference

    def load(self, archive: str) -> None:
        words = ("pull", f"docker-archive:{archive}") if self.name == "buildah" else ("load", "-i", archive)
        self._run("Loading the base image", *words)

    def save(self, id: str, archive: str) -> None:
        buildah = ("push", id, f"docker-archive:{archive}")
        self._run("Fetching the image", *(buildah if self.name == "buildah" else ("save", "-o", archive, id)))

    def build(self, dockerfile: str, context: str, scratch: str) -> str:
        """Returns the new image's id."""
        start = {"buildah": ("bud", "--layers", "--format=docker"), "podman": ("build", "--format=docker")}
        named = os.path.join(scratch, "id")
        self._run(
            "Building the image",
            *start.get(self.name, ("build",)),
            "--iidfile",
            named,
            "-f",
            dockerfile,
            context,
        )
        with open(named) as file:
            return file.read().strip().removeprefix("sha256:")


def _terminate(process: subprocess.Popen[bytes]) -> None:
    """End a builder, with SIGTERM first so that it can unmount what it mounted."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                continue


def installed(progress: Progress) -> list[Builder]:
    """The builders on PATH. If SHEPHERD_BUILDER is set, only the one that it names."""
    chosen = os.environ.get("SHEPHERD_BUILDER")
    if chosen and chosen not in NAMES:
        raise ImageError(f"SHEPHERD_BUILDER cannot be {chosen!r}.", hint=f"Use one of: {', '.join(NAMES)}.")
    return [Builder(name, progress) for name in ([chosen] if chosen else NAMES) if shutil.which(name)]


def working(progress: Progress) -> Iterator[Builder]:
    """The builders that answer. Raises Failed if none does: Docker's client is often there without its daemon."""
    problems, found = [], False
    for builder in installed(progress):
        try:
            builder.check()
        except Failed as failure:
            problems.append(str(failure))
        else:
            found = True
            yield builder
    if not found:
        raise Failed("\n".join(["That needs buildah, podman or docker, and none works here.", *problems]))


def holding(references: Sequence[str], progress: Progress) -> tuple[Builder, dict[str, str]]:
    """The first builder that has these images or can pull them, and its name for each."""
    failures = []
    for builder in working(progress):
        try:
            return builder, {each: builder.obtain(each) for each in references}
        except Failed as failure:
            failures.append(str(failure))
    raise Failed("\n".join(failures))
