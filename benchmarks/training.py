"""Flat GRPO and Tree-GRPO on generated terminal tasks, at one budget of generated tokens, and then at equal time.

    python benchmarks/training.py hf:MODEL --out DIR

Each seed has training and held-out tasks of its own, which all arms share. Runs and scores are kept in DIR, and
are not made again. To tune, give --split dev, other seeds, and arms of your own, as in
--arm 'fast=learning_rate:0.002,branches:0'. Each arm is compared with the first. Exits 1 unless the last beats it by
the paper's margin, with an interval above zero.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

import shepherd as sp
from shepherd.meta.intervals import compare
from shepherd.meta.treerl import Sampler
from shepherd.suites import TerminalSuite
from shepherd.suites.terminal import LEVELS
from shepherd.training import Settings, train
from shepherd.training.curves import plot

MARGIN = 0.052
COMMON = {
    "tasks_per_step": 3,
    "learning_rate": 0.001,
    "temperature": 0.7,
    "command_timeout": 2,
    "jobs": 48,
    "dtype": "float32",
}
# Flat and tree are each the best of seven settings on the dev split.
ARMS = {
    "flat": {"roots": 12, "branches": 0, "tasks_per_step": 2, "learning_rate": 0.002},
    "paper": {"roots": 2, "branches": 3, "credit": "paper"},
    "tree": {"roots": 2, "branches": 3, "credit": "siblings"},
}


def agent_for(level):
    """It has no turn to spare, so no mistake is forgiven."""
    return TerminalSuite(level).agent().options(max_turns=LEVELS[level][0])


async def held_out(given, model, seed, file):
    """The share of the seed's held-out tasks that the model solves greedily."""
    if not file.exists():
        tasks = TerminalSuite(given.level, given.count, f"{given.split}{seed}", split=given.split).examples()
        with tempfile.TemporaryDirectory() as project:
            async with sp.open(project, model=model, store=f"{project}/.shepherd") as scope:
                batch = await Sampler(scope, agent_for(given.level), command_timeout=2).evaluate(tasks)
        if batch.errors:
            raise sp.ShepherdError(f"A held-out task was not scored: {batch.errors[0].error}")
        file.write_text(json.dumps(batch.mean_reward))
    return json.loads(file.read_text())


def untrained(given, seed):
    return asyncio.run(held_out(given, given.model, seed, given.out / f"untrained-{given.split}-{seed}.json"))


def trained(given, name, changes, seed, tokens):
    """The run's figures up to the step that reaches `tokens`, which also has the held-out score."""

    def on_step(figures):
        print(name, seed, json.dumps(figures), file=sys.stderr, flush=True)

    settings, out = Settings(**{**COMMON, **changes}, tokens=tokens, seed=seed), given.out / f"{name}-{seed}"
    tasks = TerminalSuite(given.level, 2000, f"train{seed}").examples()
    history = asyncio.run(train(given.model, agent_for(given.level), tasks, out, settings, on_step=on_step))
    last = next(each for each in history if each["tokens"] >= tokens)
    file = given.out / f"{name}-{seed}-{given.split}-{last['step']}.json"
    if last is not history[-1] and not file.exists():
        raise sp.ShepherdError(f"{out} has been trained further than that.", hint="Give another directory.")
    last["held_out"] = asyncio.run(held_out(given, f"hf:{out / 'latest'}", seed, file))
    return history[: last["step"] + 1]


def seconds(history):
    return sum(each["seconds"] for each in history[1:])


def arm(text):
    name, _, pairs = text.partition("=")
    split = (pair.split(":") for pair in pairs.split(",") if pair)
    return name, {key: value if value.isalpha() else json.loads(value) for key, value in split}


def row(name, scores, *more):
    spread = f" ± {stdev(scores) * 100:.1f}" if len(scores) > 1 else ""
    cells = [name, f"{fmean(scores) * 100:.1f}{spread}", ", ".join(f"{s * 100:.1f}" for s in scores), *more]
    print(f"| {' | '.join(cells)} |", flush=True)


def table(title, before, runs):
    """Gives the last arm's difference from the first, paired by seed."""
    print(f"\n| {title} | Held-out success, % | By seed | Generated tokens | Seconds | Less the first arm |")
    print("|---" * 6 + "|")
    row("untrained", before, "", "", "")
    scores = {name: [history[-1]["held_out"] for history in own] for name, own in runs.items()}
    for name, own in runs.items():
        first = next(iter(scores.values()))
        difference = compare([[one - other] for one, other in zip(scores[name], first, strict=True)])
        spent = (fmean(history[-1]["tokens"] for history in own), fmean(map(seconds, own)))
        row(
            name,
            scores[name],
            *(f"{each:,.0f}" for each in spent),
            "" if scores[name] is first else str(difference),
        )
    return difference


def main(given):
    arms = dict(given.arm or ARMS)
    given.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(
        given.parallel, max_tasks_per_child=1
    ) as pool:  # Each run gives its memory back.

        def train_all(budget):
            started = {
                (name, seed): pool.submit(trained, given, name, arms[name], seed, budget(name, place))
                for place, seed in enumerate(given.seeds)
                for name in arms
            }
            return {name: [started[name, seed].result() for seed in given.seeds] for name in arms}

        def as_long_as_the_slowest(name, place):
            own, longest = runs[name][place], max(seconds(each[place]) for each in runs.values())
            return round(own[-1]["tokens"] * longest / seconds(own))

        before = list(pool.map(untrained, [given] * len(given.seeds), given.seeds))
        runs = train_all(lambda name, place: given.tokens)
        plot(runs, given.out / "curves.png")
        difference = table("At equal tokens", before, runs)
        if given.split == "test":
            table("At equal time", before, train_all(as_long_as_the_slowest))
    return difference.difference >= MARGIN and difference.interval is not None and difference.interval[0] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="hf:NAME")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--level", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=7000)
    parser.add_argument("--count", type=int, default=64, help="held-out tasks")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--arm", type=arm, action="append", help="NAME=SETTING:VALUE,...")
    parser.add_argument("--parallel", type=int, default=1, help="runs at a time")
    sys.exit(not main(parser.parse_args()))
