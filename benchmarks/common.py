"""Timing, test projects and the table of results."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from shepherd.trace.store import existing_store

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for its scripted server and its browser

GIT = [
    "git",
    "-c",
    "user.name=b",
    "-c",
    "user.email=b@localhost",
    "-c",
    "gc.auto=0",
    "-c",
    "init.defaultBranch=main",
]


class Times(list[float]):
    """Samples, in seconds."""

    @contextmanager
    def sample(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.append(time.perf_counter() - start)

    @property
    def median(self) -> float:
        return statistics.median(self)

    def __str__(self) -> str:
        def shown(seconds: float) -> str:
            return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f}"

        tail = (
            f" (p95 {shown(statistics.quantiles(self, n=20, method='inclusive')[-1])})"
            if len(self) >= 20
            else ""
        )
        return f"{shown(self.median)} ms{tail}"


@dataclass
class Table:
    """Prints each row as it is measured."""

    missed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        print("| Measure | Shepherd | Compared with | Result | Target |\n|---|---|---|---|---|")

    def row(
        self, name: str, ours: object, theirs: object, result: str, target: str = "", met: bool = True
    ) -> None:
        self.missed += [] if met else [name]
        print(f"| {name} | {ours} | {theirs} | {result} | {target}{'' if met else ' (missed)'} |", flush=True)

    def faster(self, name: str, ours: Times, label: str, theirs: Times | None, target: float = 0) -> None:
        if theirs is None:
            self.row(name, ours, f"{label}: not measured", "")
            return
        ratio = theirs.median / ours.median
        goal = f"at least {target:g}x" if target else ""
        self.row(name, ours, f"{label}: {theirs}", f"{ratio:.1f}x faster", goal, ratio >= target)

    def within(self, name: str, ours: Times, label: str, theirs: Times, target: float = 0) -> None:
        ratio = ours.median / theirs.median
        goal = f"at most {target:g}x" if target else ""
        self.row(
            name, ours, f"{label}: {theirs}", f"{ratio:.2f}x the time", goal, not target or ratio <= target
        )


def run(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def make_project(directory: Path, files: int) -> Path:
    """Distinct text files of 1 KB and 32 lines, a hundred to a directory."""
    rng = random.Random(0)
    for number in range(files):
        path = directory / f"d{number // 100}" / f"f{number}.txt"
        if number % 100 == 0:
            path.parent.mkdir(parents=True)
        path.write_text("".join(f"{rng.getrandbits(124):031x}\n" for _ in range(32)))
    os.sync()
    return directory


def store_bytes(project: Path) -> int:
    """Allocated blocks, those of the cache and of directories included."""
    directory = existing_store(os.path.realpath(project))
    paths = (os.path.join(top, name) for top, dirs, files in os.walk(directory) for name in dirs + files)
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):  # An image that is being written may be renamed.
            total += os.lstat(path).st_blocks * 512
    return total
