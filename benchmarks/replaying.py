"""What counterfactual replay saves on a five-stage workflow, with a real model.

    python benchmarks/replaying.py hf:MODEL --math math500.jsonl --ifbench ifbench.jsonl

Each candidate rewords one stage of a suite's baseline, and is judged on the same rows by replay and by a full run.
Exits 1 if a target is missed.
"""

import argparse
import asyncio
import random
import re
import sys
import tempfile
import time
from dataclasses import dataclass

import torch

import shepherd as sp
from shepherd.models.hf import HuggingFace
from shepherd.suites import IFBenchSuite, MathSuite

OVERHEAD, SAVING = 1.05, 0.70


@dataclass
class Cost:
    tokens: int = 0
    seconds: float = 0
    affected_tokens: int = 0
    model_seconds: float = 0


def reworded(source, stage):
    at = [match.end() for match in re.finditer(r'sp\.ask\(\s*f"', source)][stage]
    return f"{source[:at]}Be brief and exact. {source[at:]}"


def replies(scope):
    return [commit for commit in scope.log() if commit.event.kind == "model.outcome"]


async def judged(root, model, example, task, cost, parent=None):
    """With the prompt cache empty, so that neither way gains from going second."""
    await model.forget()
    scope, started, busy = await root.fork(), time.perf_counter(), model.seconds
    with scope.budget(calls=100) as budget:
        task = example.task(task)
        await (scope.replay(task, reuse=True, of=parent.head) if parent else scope.run(task))
    cost.seconds += time.perf_counter() - started
    cost.model_seconds += model.seconds - busy
    cost.tokens += budget.spent.total_tokens
    return scope, (scope.head.event.result, (await example.verify(scope)).reward)


async def measure(root, model, suite, given):
    examples = random.Random(0).sample(suite.examples(), given.rows)
    source, met = suite.workflow().source(), True

    def load(text):
        return sp.load_task(text, "solve").options(temperature=0, max_output_tokens=given.tokens)

    parents = [(await judged(root, model, example, load(source), Cost()))[0] for example in examples]
    for stage in range(5):
        task, full, replay, agreed = load(reworded(source, stage)), Cost(), Cost(), 0
        for example, parent in zip(examples, parents, strict=True):
            scope, expected = await judged(root, model, example, task, full)
            full.affected_tokens += sum(each.usage.total_tokens for each in replies(scope)[stage:])
            agreed += (await judged(root, model, example, task, replay, parent))[1] == expected
        ratios = replay.tokens / full.affected_tokens, replay.seconds / replay.model_seconds
        saving = 1 - replay.seconds / full.seconds
        ok = max(ratios) <= OVERHEAD and (stage < 4 or saving >= SAVING) and agreed == len(examples)
        met &= ok
        print(
            f"| {suite.name} | {stage + 1} | {replay.tokens:,} / {full.tokens:,} "
            f"| {replay.seconds:.1f} / {full.seconds:.1f} | {saving:.0%} | {ratios[0]:.2f}x, {ratios[1]:.3f}x "
            f"| {agreed} of {len(examples)}{'' if ok else ' (missed)'} |",
            flush=True,
        )
    return met


async def main(given):
    torch.set_num_threads(given.threads)
    model = HuggingFace(given.model.removeprefix("hf:"))
    await model.complete(sp.Request((sp.Message("user", "Hello."),), max_output_tokens=2))
    print("| Suite | Stage edited | Tokens, replay / full | Seconds, replay / full | Time saved ", end="")
    print("| Over the affected stages: tokens, time | Same result |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as project:
        async with sp.open(project, model=model, store=f"{project}/.shepherd") as root:
            suites = (MathSuite(given.math), IFBenchSuite(given.ifbench))
            return all([await measure(root, model, suite, given) for suite in suites])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="hf:NAME")
    parser.add_argument("--math", required=True, help="MATH-500")
    parser.add_argument("--ifbench", required=True, help="IFBench's test file")
    parser.add_argument("--rows", type=int, default=2, help="of each")
    parser.add_argument("--tokens", type=int, default=32, help="the longest reply")
    parser.add_argument(
        "--threads", type=int, default=1, help="the model's; a free core starts the next sandbox"
    )
    sys.exit(not asyncio.run(main(parser.parse_args())))
