"""Compare the runtime with the model. Run it as `PYTHONPATH=lean python -m difftest`, after `lake build`.

Each kind of case is a module. `generate` makes a case from a seed, `check` runs it on both sides, and `smaller` gives
simpler cases. Its `place` says whether a case needs a project of its "own", a "shared" one, or none.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
import traceback
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from . import concurrency, directory, meta_agents, scopes, storage
from .harness import Mismatch, Model, new_project
from .shrink import shrink

MODEL = Path(__file__).parent.parent / ".lake" / "build" / "bin" / "model"
KINDS = {
    "scopes": (scopes, 300),
    "concurrency": (concurrency, 50),
    "meta-agents": (meta_agents, 30),
    "directory": (directory, 50),
    "storage": (storage, 50),
}
"""Each with the number of sequences that it gets by default."""
_CASES_PER_STORE = 10
_SECONDS_PER_CASE = 120


def _project_for(kind):
    return new_project() if kind.place else nullcontext()


async def _failure(model, kind, project, case, counts):
    """What differs, or None."""
    try:
        async with asyncio.timeout(_SECONDS_PER_CASE):
            await kind.check(model, project, case, counts)
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception:
        return traceback.format_exc()
    return None


async def _report(model, kind, seed, failure, first_in_store):
    async def fails(candidate):
        async with _project_for(kind) as project:
            return await _failure(model, kind, project, candidate, Counter())

    if not await fails(case := kind.generate(seed)):
        again = f"--seed {first_in_store} --count {seed - first_in_store + 1}"
        print(
            f"Seed {seed} differs, but not when it is run alone. Repeat it with {again}.", failure, sep="\n"
        )
        return
    small, failure = await shrink(case, failure, fails, kind.smaller)
    print(f"Seed {seed} differs. It shrinks to this:")
    print(*map(json.dumps, small if isinstance(small, list) else [small]), failure, sep="\n")


async def _agrees(model, name, seeds):
    kind, counts, started = KINDS[name][0], Counter(), time.monotonic()
    size = _CASES_PER_STORE if kind.place == "shared" else 1
    for first in range(0, len(seeds), size):
        async with _project_for(kind) as project:
            for seed in seeds[first : first + size]:
                if failure := await _failure(model, kind, project, kind.generate(seed), counts):
                    print(
                        f"{name}: case {seed - seeds[0] + 1} failed after {time.monotonic() - started:.1f} s."
                    )
                    await _report(model, kind, seed, failure, seeds[first])
                    return False
        if first and first % 1000 == 0:
            print(f"{first} so far", file=sys.stderr)
    print(f"{name}: {len(seeds)} sequences agree, in {time.monotonic() - started:.0f} s.")
    for verb in sorted({verb for verb, _ in counts}):
        answers = sorted((answer, count) for (each, answer), count in counts.items() if each == verb)
        print(f"  {verb:10}", ", ".join(f"{count} {answer}" for answer, count in answers), flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="difftest", description=__doc__)
    parser.add_argument("--kind", choices=KINDS, action="append", help="default: all")
    parser.add_argument("--count", type=int, help="how many sequences of each kind to compare")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first; the others count up")
    options = parser.parse_args()
    if not MODEL.exists():
        parser.error(f"{MODEL} is missing. Run `lake build` in lean/.")
    with subprocess.Popen([MODEL], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        agreed = [
            asyncio.run(
                _agrees(
                    Model(process),
                    name,
                    range(options.seed, options.seed + (options.count or KINDS[name][1])),
                )
            )
            for name in options.kind or KINDS
        ]
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
