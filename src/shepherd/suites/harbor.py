"""Tasks in Harbor's format, as Terminal-Bench 2 and Endless Terminals have them."""

from __future__ import annotations

import asyncio
import json
import math
import os
import re
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from shepherd.errors import NoSuchFile, ShepherdError
from shepherd.meta.mishaps import why_cut_short, why_offline
from shepherd.runtime import copying
from shepherd.runtime.scope import Scope, ref_of
from shepherd.sandbox.images.source import Image
from shepherd.suites.entry_point import start_entry_point
from shepherd.suites.example import CANARY, Example, Score, SuiteError, TestsCutShort, Unusable, read_text
from shepherd.suites.harbor_format import Config, Healthcheck, exports, read_config
from shepherd.trace.commits import Commit
from shepherd.trace.events import ShellOutcome
from shepherd.trace.images import ROOT, settings_of
from shepherd.trace.layout import PathLike, is_within
from shepherd.trace.storage.trees import EMPTY, Entry

_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+\s*", re.IGNORECASE)
_WORKDIR = re.compile(r"^[ \t]*WORKDIR[ \t]+(/[\w./-]*)[ \t\r]*$", re.I | re.M)
_OPEN_TO_ALL = replace(EMPTY, mode=stat.S_IFDIR | 0o777)
_OUTPUT_CHARACTERS = 4000
_CANARY_WITHIN = 1 << 20
_DOWNLOADS = re.compile(
    rb"^[^#\n]*\b(?:(?:curl|wget) [^\n]*https://|(?:apt|apt-get|pip3?|npm) install|uvx )", re.M
)
_MISSING = re.compile(
    r": (?:command )?not found$|No module named|No such file or directory: '[\w+.-]+'$", re.M
)
"""A sign that the tests lack a program or a package. That may also be the agent's fault."""
LOG_DIRECTORIES = {f"/logs/{name}": _OPEN_TO_ALL for name in ("agent", "verifier", "artifacts")}


@dataclass(frozen=True)
class ImageChoice:
    """`image` is used as it is for every task. `build` prefers a task's Dockerfile to its `docker_image`."""

    image: PathLike | None = None
    map: Mapping[str, PathLike] | None = None
    build: bool = False

    def of(
        self, environment: Path, prebuilt: str | None, workdir: str | None, user: str | None = None
    ) -> Image:
        dockerfile = environment / "Dockerfile"
        if any((environment / f"docker-compose.{end}").exists() for end in ("yaml", "yml")):
            raise SuiteError(
                f"{environment} has a Compose file, which Shepherd cannot run.", hint="Leave this task out."
            )
        source: PathLike | None = self.image
        if source is not None and dockerfile.is_file():
            workdir = workdir or next(reversed(_WORKDIR.findall(read_text(dockerfile))), None)
        elif source is None and prebuilt and not (self.build and dockerfile.is_file()):
            source = local if (local := environment.parent / prebuilt).exists() else prebuilt
            if is_within(os.path.realpath(Path.home()), os.path.realpath(os.path.expanduser(source))):
                raise SuiteError(
                    f"The docker_image of {environment.parent} holds your home directory.",
                    hint="Name another.",
                )
        elif source is None and dockerfile.is_file():
            source = dockerfile
        if source is None:
            raise SuiteError(
                f"There is no {dockerfile}, and task.toml names no docker_image.",
                hint="Add one, or give --image.",
            )
        return Image(source, workdir=workdir, user=user, map=self.map or {})


class HarborSuite:
    """The task in a directory, or all those under it. `image`, `map` and `build` are as the flags of `eval`."""

    def __init__(
        self,
        directory: PathLike,
        *,
        image: PathLike | None = None,
        map: Mapping[str, PathLike] | None = None,
        build: bool = False,
    ) -> None:
        self.directory = Path(os.path.abspath(os.fsdecode(directory)))
        self._images = ImageChoice(image, map, build)

    def examples(self) -> list[Example]:
        if not self.directory.is_dir():
            raise SuiteError(
                f"{self.directory} is not a directory.", hint="Give one that holds Harbor tasks."
            )
        if not (tasks := list(_task_directories(self.directory, set()))):
            older = any(self.directory.glob("*/task.yaml")) or (self.directory / "task.yaml").exists()
            advice = (
                "Convert these older ones with `harbor tasks migrate`." if older else "Give their directory."
            )
            raise SuiteError(f"There is no Harbor task, with a task.toml, in {self.directory}. {advice}")
        return [self._example(path) for path in tasks]

    def _example(self, path: Path) -> Example:
        name = path.name if path == self.directory else str(path.relative_to(self.directory))
        try:
            return self._read(path, name)
        except ShepherdError as error:
            return Unusable(name=name, problem=str(error))

    def _read(self, path: Path, name: str) -> Example:
        config, environment = read_config(path / "task.toml"), path / "environment"
        if not (
            instruction := _CANARY.sub("", re.sub(r"\r\n?", "\n", read_text(path / "instruction.md")))
        ).strip():
            raise SuiteError(f"{path / 'instruction.md'} is empty.", hint="Write the task there.")
        if not (path / "tests" / "test.sh").is_file():
            raise SuiteError(f"There is no {path / 'tests' / 'test.sh'}. A Harbor task needs that file.")
        files = {"tests": str(path / "tests")}
        if (path / "solution" / "solve.sh").is_file():
            files["solution"] = str(path / "solution")
        if environment.is_dir() and not (environment / "Dockerfile").exists():
            files["environment"] = str(environment)
        user = None if config.agent.user is None else str(config.agent.user)
        return HarborTask(
            name=name,
            instruction=instruction,
            image=self._images.of(
                environment, config.environment.docker_image, config.environment.workdir, user
            ),
            files=files,
            timeout=config.agent.timeout_sec,
            offline=config.offline(config.agent),
            config=config,
        )


def _task_directories(directory: Path, seen: set[Path]) -> Iterator[Path]:
    if (directory / "task.toml").exists() or (directory / "instruction.md").exists():
        yield directory
    elif (real := directory.resolve()) not in seen and os.access(directory, os.R_OK):
        seen.add(real)
        for inner in sorted(directory.iterdir()):
            if inner.is_dir() and not inner.name.startswith("."):
                yield from _task_directories(inner, seen)


@dataclass(frozen=True, kw_only=True)
class HarborTask(Example):
    config: Config

    @cached_property
    def canary(self) -> str | None:
        if not isinstance(tests := self.files["tests"], str):
            return None
        for path in sorted(Path(tests).parent.rglob("*")):
            if path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    if CANARY.search(file.read(_CANARY_WITHIN)):
                        return str(path)
        return None

    @property
    def expects_network(self) -> bool:
        return not (self.offline and self.config.offline(self.config.verifier))

    @property
    def _downloads(self) -> bool:
        return isinstance(tests := self.files["tests"], str) and bool(
            _DOWNLOADS.search(Path(tests, "test.sh").read_bytes())
        )

    async def setup(self, scope: Scope) -> None:
        environment, trees = self.config.environment, ref_of(scope).session.store.graph.trees
        if (settings := settings_of(trees, scope.head.root)) is None:
            raise SuiteError(
                f"{self.name} needs its image.", hint="Open it with sp.open(None, image=example.image)."
            )
        files = (
            {settings.workdir: await self._directory(scope, "environment")}
            if "environment" in self.files
            else {}
        )
        await copying.copy_in(scope, {**LOG_DIRECTORIES, **files}, keep=True)
        if (started := await scope.sh(exports(environment.env) or "true")).exit_code:
            raise SuiteError(f"The environment of {self.name} does not start: {_tail(started)}")
        await start_entry_point(scope)
        if environment.healthcheck:
            await self._await_health(scope, environment.healthcheck)

    async def _await_health(self, scope: Scope, check: Healthcheck) -> None:
        counted_from, failures = time.monotonic() + check.start_period_sec, 0
        command = exports(self.config.environment.env) + check.command
        while (done := await scope.sh(command, timeout=check.timeout_sec, user="")).exit_code:
            if (failures := failures + (time.monotonic() >= counted_from)) >= check.retries:
                raise SuiteError(f"The environment of {self.name} fails its health check: {_tail(done)}")
            await asyncio.sleep(check.interval_sec)

    async def _directory(self, scope: Scope, name: str, script: bytes = b"") -> Entry:
        session = ref_of(scope).session
        trees, stored = (
            session.store.graph.trees,
            await session.library(lambda each: each.files(self.files[name])),
        )
        directory = copying.files_of(trees, stored)
        if (file := trees.get(directory, script)) is None:
            return directory
        return trees.update(directory, {script: replace(file, mode=file.mode | 0o555)})

    async def solve(self, scope: Scope) -> None:
        if "solution" not in self.files:
            raise SuiteError(
                f"{self.name} has no solution/solve.sh.", hint="Add it, or evaluate another agent."
            )
        await copying.copy_in(scope, {"/solution": await self._directory(scope, "solution", b"solve.sh")})
        variables = {
            "DEBIAN_FRONTEND": "noninteractive",
            **self.config.environment.env,
            **self.config.solution.env,
        }
        await scope.sh(exports(variables) + "/solution/solve.sh", timeout=self.timeout, user="")

    async def check(self, scratch: Scope) -> Score:
        """If the tests fail for want of a program, that counts only where the reference solution passes them."""
        score = await self._test(scratch)
        if score.reward < 1 and "solution" in self.files and _MISSING.search(score.output):
            if not self._controls:
                await scratch.revert(ref_of(scratch).branch.first)
                ref_of(scratch).policy.offline = self.offline
                await self.setup(scratch)
                await self.solve(scratch)
                self._controls.append(await self._test(scratch))
            if (control := self._controls[0]).reward < 1:
                raise SuiteError(
                    f"The reference solution of {self.name} fails too, so its environment is broken. "
                    f"The output ends:\n{control.output.strip()[-600:]}"
                )
        return score

    @cached_property
    def _controls(self) -> list[Score]:
        """The reference solution's score, once that has been needed."""
        return []

    async def _test(self, scratch: Scope) -> Score:
        """The tests get a shell of their own, and whatever the agent left in /tests or as a reward is removed."""
        graph, verifier = ref_of(scratch).session.store.graph, self.config.verifier
        first = ref_of(scratch).branch.first
        own = graph.trees.find(first.root, (ROOT, b"tests"))
        tests = graph.trees.overlaid(own, await self._directory(scratch, "tests", b"test.sh"))
        await copying.copy_in(scratch, {"/tests": tests, "/logs/verifier": _OPEN_TO_ALL})
        ref_of(scratch).policy.offline = self.config.offline(verifier)
        user, timeout = verifier.user, verifier.timeout_sec or 600
        if user is None and self.config.agent.user is not None and first.other_seq is not None:
            image = settings_of(graph.trees, graph.get(first.other_seq).root)
            user = f"{image.account.uid}:{image.account.gid}" if image else None
        command = exports({**self.config.environment.env, **verifier.env}) + "/tests/test.sh"
        start = scratch.head.index
        done = await scratch.sh(command, timeout=timeout, user="" if user is None else str(user))
        if done.timed_out:
            raise SuiteError(f"The tests of {self.name} did not end in {timeout:g} s. {_tail(done)}")
        try:
            parts = _rewards(scratch.head)
        except (ValueError, ShepherdError) as problem:
            kind = TestsCutShort if why_cut_short(done) else SuiteError
            raise kind(f"The tests of {self.name} gave no reward: {problem}. {_tail(done)}") from None
        reward = parts.get("reward", fmean(parts.values()))
        if reward < 1 and (cause := why_cut_short(done)):
            raise TestsCutShort(f"The tests of {self.name} were cut short: {cause}.", hint="Run this again.")
        if (
            reward < 1
            and not self.config.offline(verifier)
            and (cause := why_offline(done, scratch.log(start)))
        ):
            raise SuiteError(
                f"The tests of {self.name} failed after a connection was refused: {cause}.",
                hint="Allow it with --allow HOST or --network.",
            )
        return Score(
            reward, parts if len(parts) > 1 else {}, (done.stdout + done.stderr)[-_OUTPUT_CHARACTERS:]
        )


def _tail(done: ShellOutcome) -> str:
    output = (done.stdout + done.stderr).strip()[-600:]
    return f"The output ends:\n{output}" if output else "There was no output."


def _rewards(commit: Commit) -> dict[str, float]:
    for name, parse in (("reward.json", json.loads), ("reward.txt", float)):
        try:
            text = commit.read(f"/logs/verifier/{name}").decode("utf-8-sig", "replace")
        except NoSuchFile:
            continue
        try:
            value = parse(text)
            parts = value if isinstance(value, dict) else {"reward": value}
            if parts and all(
                isinstance(each, int | float) and math.isfinite(each) for each in parts.values()
            ):
                return {key: float(each) for key, each in parts.items()}
        except (ValueError, OverflowError, RecursionError):
            pass
        raise ValueError(f"/logs/verifier/{name} holds {text[:60]!r}, where there should be finite numbers")
    raise ValueError("they wrote neither /logs/verifier/reward.txt nor reward.json")
