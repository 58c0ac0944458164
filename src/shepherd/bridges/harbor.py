"""Shepherd's sandbox as an environment of Harbor: `harbor run -e shepherd.bridges.harbor:ShepherdEnvironment`."""

from __future__ import annotations

import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from msgspec.structs import replace

from shepherd.engine.run import Run
from shepherd.errors import InvalidValue, NoSuchFile, ShepherdError
from shepherd.runtime import copying, effects
from shepherd.runtime.scope import scope_of
from shepherd.runtime.session import Session
from shepherd.sandbox.backends import chosen
from shepherd.sandbox.config import Network
from shepherd.sandbox.images.directory import DirectoryReader
from shepherd.sandbox.images.source import Image, parse_map
from shepherd.sandbox.shell import split_secrets
from shepherd.sandbox.threads import in_thread
from shepherd.suites.entry_point import start_entry_point
from shepherd.suites.harbor import LOG_DIRECTORIES, ImageChoice
from shepherd.trace.events import ShellOutcome
from shepherd.trace.storage.trees import Entry, Trees
from shepherd.trace.store import Store
from shepherd.workspace.branch import LiveBranch
from shepherd.workspace.observer import Observer


class _Log(Observer):
    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def warn(self, message: str) -> None:
        self._logger.warning(message)


class ShepherdEnvironment(BaseEnvironment):  # type: ignore[misc]
    """Each trial is the branch `harbor/TRIAL`. Options come through `--ek`: image, image_map, network and store."""

    def __init__(
        self,
        *args: Any,
        image: str | None = None,
        image_map: str | dict[str, str] = "",
        network: Network = False,
        store: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._local = image
        if isinstance(image_map, str):
            image_map = parse_map([entry for entry in image_map.split(",") if entry])
        self._map = image_map
        self._backend, self._network, self._store = chosen("auto", network), network, store
        self._exits = AsyncExitStack()
        self._live: LiveBranch | None = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "shepherd"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True, dynamic_network_policy=True)

    def _image(self, build: bool) -> Image:
        config = self.task_env_config
        return ImageChoice(self._local, self._map, build).of(
            self.environment_dir, config.docker_image, config.workdir
        )

    def _validate_definition(self) -> None:
        self._image(build=False)

    @property
    def _branch(self) -> LiveBranch:
        if self._live is None:
            raise ShepherdError("The environment is not running.", hint="Start it first.")
        return self._live

    async def start(self, force_build: bool) -> None:
        store = Store(".", store=self._store, create=True)
        session = Session(store, network=self._network, backend=self._backend, observer=_Log(self.logger))
        await self._exits.enter_async_context(session)
        name = "harbor/" + re.sub(r"[^\w.+-]", "_", self.session_id)[:160]
        if store.refs.get(name):
            name += f"-{os.urandom(3).hex()}"
        try:
            self._live = await session.open(name, None, self._image(force_build), project=False)
            await self._apply_network_policy(self.network_policy)
            await copying.copy_in(scope_of(self._live), LOG_DIRECTORIES, keep=True)
            await start_entry_point(scope_of(self._live))
            await self._upload_environment_dir_after_start()
        except BaseException:
            await self.stop(delete=False)
            raise

    async def _apply_network_policy(self, network_policy: Any) -> None:
        self._branch.policy.offline = network_policy.network_mode.value != "public"

    async def stop(self, delete: bool) -> None:
        """The branch stays, whatever `delete` says: it holds no process, and `shepherd discard` drops it."""
        self._live = None
        await self._exits.aclose()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        plain, secrets = split_secrets(self._merge_env(env) or {})
        lines = [f"export {name}={shlex.quote(value)}" for name, value in plain.items()]
        if cwd:
            lines.append(f"cd -- {shlex.quote(cwd)} || exit 126")
        user = self._resolve_user(user)
        done = await self._sh("\n".join([*lines, command]), timeout_sec or None, user, secrets=secrets)
        if done.timed_out:
            raise RuntimeError(
                f"Command timed out after {timeout_sec} seconds"
            )  # As Harbor's environments do.
        return ExecResult(stdout=done.stdout or None, stderr=done.stderr or None, return_code=done.exit_code)

    async def _sh(
        self, command: str, timeout: float | None, user: str | int | None, **more: Any
    ) -> ShellOutcome:
        intent = effects.shell_intent(command, timeout, "" if user is None else str(user))
        step = await Run(self._branch).drive(lambda context: effects.perform(context, intent, **more))
        return step.outcome(ShellOutcome)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        place, there = self._find(target_path)
        await self._upload(
            source_path, f"{place}/{Path(source_path).name}" if there and there.is_dir else place
        )

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload(source_dir, self._find(target_dir)[0])

    async def _upload(self, source: Path | str, target: str) -> None:
        trees = self._branch.store.graph.trees
        entry = await in_thread(
            lambda progress: DirectoryReader(trees, progress).read(os.path.realpath(source))
        )
        if entry is None:
            raise InvalidValue(f"{source} is a device or a socket. Upload a file or a directory.")
        if entry.is_dir:
            entry = replace(entry, mode=entry.mode | 0o555)
        if not self._branch.has_processes:
            await copying.copy_in(scope_of(self._branch), {target: entry}, keep=True)
            return
        # Files that are put into the commit would reach live processes only by restarting them.
        for path, each in _walk(trees, target, entry):
            word, above, mode = shlex.quote(path), shlex.quote(os.path.dirname(path)), stat.S_IMODE(each.mode)
            command = f"mkdir -p {above} && rm -f {word} && cat > {word} && chmod {mode:o} {word}"
            if each.is_dir:
                command = f"mkdir -p {word}"
            elif each.is_link:
                command = f"ln -sfn -- {shlex.quote(os.fsdecode(each.ref))} {word}"
            done = await self._sh(command, None, "0", stdin=trees.content(each) if each.is_file else b"")
            if done.exit_code:
                raise ShepherdError(f"Cannot upload {path}: {done.stderr.strip()}")

    def _find(self, path: str) -> tuple[str, Entry | None]:
        graph, top = self._branch.store.graph, self._branch.head.root
        return graph.layout.of(graph.trees, top).resolve(graph.trees, top, str(path))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._download(source_path, Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(source_dir, Path(target_dir))

    async def _download(self, source: str, target: Path) -> None:
        """Only files and directories come out: a link that the agent made must not lead Harbor anywhere."""
        if self._branch.has_processes:  # What they have written since the last command is not recorded yet.
            await self._sh("true", None, None)
        trees, entry = self._branch.store.graph.trees, self._find(source)[1]
        if entry is None:
            raise NoSuchFile(f"There is no {source} in the environment.")

        def write(_: object) -> None:
            target.parent.mkdir(parents=True, exist_ok=True)
            for path, each in _walk(trees, str(target), entry):
                if each.is_dir:
                    os.makedirs(path, exist_ok=True)
                elif each.is_file:
                    with open(path, "wb") as file:
                        file.writelines(trees.objects.pieces(each.ref, each.size))

        await in_thread(write)


def _walk(trees: Trees, path: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    yield path, entry
    if entry.is_dir:
        for name, each in trees.entries(entry).items():
            yield from _walk(trees, os.path.join(path, os.fsdecode(name)), each)
