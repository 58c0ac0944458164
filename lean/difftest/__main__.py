"""Compare the runtime with the model. Run it as `PYTHONPATH=lean python -m difftest`, after `lake build`."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import shepherd as sp

from . import generate, spelling
from .compare import Mismatch, compare
from .shrink import shrink

MODEL = Path(__file__).parent.parent / ".lake" / "build" / "bin" / "model"
_CASES_PER_STORE = 10
_SECONDS_PER_CASE = 120


class Model:
    """The compiled Lean model, which answers a line with a line."""

    def __init__(self, process):
        self._process = process

    def play(self, moves):
        print(json.dumps({"files": generate.FILES, "moves": moves}), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@asynccontextmanager
async def _project():
    with tempfile.TemporaryDirectory(prefix="difftest-") as directory:
        project, store = Path(directory, "project"), Path(directory, "store")
        for path in spelling.PATHS:
            (project / path).parent.mkdir(parents=True, exist_ok=True)
        for path, text in generate.FILES:
            (project / spelling.PATHS[path]).write_bytes(spelling.file_bytes(path, text))
        async with sp.open(project, store=store) as root:
            with sp.Store(project, store=store) as reader:
                yield root, reader


async def _failure(project, moves, expected):
    """What differs, or None."""
    try:
        async with asyncio.timeout(_SECONDS_PER_CASE):
            await compare(*project, moves, expected)
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception:
        return traceback.format_exc()
    return None


def _tally(counts, moves, expected):
    for move, after in zip(moves, expected["moves"], strict=True):
        verb, (answer, fields) = spelling.split(move["verb"])[0], spelling.split(after["answer"])
        if fields.get("divergedAt") is not None:
            answer = "diverged"
        elif fields.get("compensated"):
            answer = "compensated"
        counts[verb, answer] += 1


async def _report(model, seed, moves, failure, first_in_store):
    async def fails(candidate):
        async with _project() as project:
            return await _failure(project, candidate, model.play(candidate))

    if not await fails(moves):
        again = f"--seed {first_in_store} --count {seed - first_in_store + 1}"
        print(
            f"Seed {seed} differs, but not in a store of its own. Repeat it with {again}.", failure, sep="\n"
        )
        return
    small, failure = await shrink(moves, failure, fails)
    print(f"Seed {seed} differs. Its {len(moves)} moves shrink to {len(small)}:")
    print(*map(json.dumps, small), failure, sep="\n")


async def _run(model, seeds):
    counts, commits, started = Counter(), 0, time.monotonic()
    for first in range(0, len(seeds), _CASES_PER_STORE):
        async with _project() as project:
            for seed in seeds[first : first + _CASES_PER_STORE]:
                expected = model.play(moves := generate.moves(seed))
                if failure := await _failure(project, moves, expected):
                    print(f"Case {seed - seeds[0] + 1} failed after {time.monotonic() - started:.1f} s.")
                    await _report(model, seed, moves, failure, seeds[first])
                    return 1
                _tally(counts, moves, expected)
                commits += len(expected["commits"]) - 1
        if first and first % 1000 == 0:
            print(f"{first} so far", file=sys.stderr)
    for verb in sorted({verb for verb, _ in counts}):
        answers = sorted((answer, count) for (each, answer), count in counts.items() if each == verb)
        print(f"{verb:10}", ", ".join(f"{count} {answer}" for answer, count in answers))
    seconds = time.monotonic() - started
    print(f"{len(seeds)} sequences agree: {counts.total()} operations, {commits} commits, {seconds:.0f} s.")
    return 0


def main():
    parser = argparse.ArgumentParser(prog="difftest", description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="how many sequences to compare")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first; the others count up")
    options = parser.parse_args()
    if not MODEL.exists():
        parser.error(f"{MODEL} is missing. Run `lake build` in lean/.")
    with subprocess.Popen([MODEL], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        return asyncio.run(_run(Model(process), range(options.seed, options.seed + options.count)))


if __name__ == "__main__":
    sys.exit(main())
