"""Flat GRPO and Tree-GRPO on generated terminal tasks, at one budget of generated tokens.

    python benchmarks/training.py hf:MODEL --out DIR

Each seed has training and held-out tasks of its own, which all arms share. Runs are carried on if DIR has them. To
tune, give --split dev and arms of your own, as in --arm 'fast=learning_rate:0.002,branches:0'. Exits 1 if a target is
missed.
"""

import argparse
import asyncio
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

from shepherd.suites import TerminalSuite
from shepherd.suites.terminal import LEVELS
from shepherd.training import Settings, train
from shepherd.training.curves import plot

GAIN, MARGIN = 0.20, 0.052
COMMON = {
    "tasks_per_step": 3,
    "learning_rate": 0.001,
    "temperature": 0.7,
    "command_timeout": 2,
    "jobs": 48,
    "dtype": "float32",
    "eval_every": 100,
}
ARMS = {"flat": {"roots": 6, "branches": 0}, "tree": {"roots": 2, "branches": 3}}


def run(given, name, changes, seed):
    changes = {"level": given.level, **changes}
    level = changes.pop("level")
    settings = Settings(**{**COMMON, **changes}, tokens=given.tokens, seed=seed)
    tasks, held_out = (
        TerminalSuite(level, 2000, f"train{seed}"),
        TerminalSuite(level, given.count, f"{given.split}{seed}"),
    )

    def on_step(figures):
        print(name, seed, json.dumps(figures), file=sys.stderr, flush=True)

    agent = tasks.agent().options(max_turns=LEVELS[level][0])  # No turn to spare, so no mistake is forgiven.
    out = given.out / f"{name}-{seed}"
    return asyncio.run(
        train(
            given.model,
            agent,
            tasks.examples(),
            out,
            settings,
            held_out=held_out.examples(),
            on_step=on_step,
        )
    )


def arm(text):
    name, _, pairs = text.partition("=")
    split = (pair.split(":") for pair in pairs.split(",") if pair)
    return name, {key: value if value.isalpha() else json.loads(value) for key, value in split}


def row(name, scores, tokens=""):
    spread = f" ± {stdev(scores) * 100:.1f}" if len(scores) > 1 else ""
    print(
        f"| {name} | {fmean(scores) * 100:.1f}{spread} | {', '.join(f'{s * 100:.1f}' for s in scores)} | {tokens} |"
    )
    return fmean(scores)


def main(given):
    arms = dict(given.arm or ARMS)
    with ProcessPoolExecutor(given.parallel, multiprocessing.get_context("spawn")) as pool:
        started = {
            name: [pool.submit(run, given, name, arms[name], seed) for seed in given.seeds] for name in arms
        }
        runs = {name: [each.result() for each in own] for name, own in started.items()}
    plot(runs, given.out / "curves.png")
    print("| | Held-out success, % | By seed | Generated tokens |\n|---|---|---|---|")
    untrained = row("untrained", [history[0]["held_out"] for history in next(iter(runs.values()))])
    means = {
        name: row(
            name, [each[-1]["held_out"] for each in own], f"{fmean(each[-1]['tokens'] for each in own):,.0f}"
        )
        for name, own in runs.items()
    }
    return min(means.values()) - untrained >= GAIN and means.get("tree", 1) - means.get("flat", 0) >= MARGIN


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="hf:NAME")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--level", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=4500)
    parser.add_argument("--count", type=int, default=64, help="held-out tasks")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arm", type=arm, action="append", help="NAME=SETTING:VALUE,...")
    parser.add_argument("--parallel", type=int, default=1, help="runs at a time")
    sys.exit(not main(parser.parse_args()))
