"""train: Tree-GRPO or flat GRPO, on generated tasks or Harbor's."""

from __future__ import annotations

import asyncio
import os
import re
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from shepherd import training
from shepherd.cli import estimates
from shepherd.cli.sessions import command, executor_for, sandbox_settings
from shepherd.cli.tasks import agent_named, task_options
from shepherd.cli.terminal import say, say_json, warn
from shepherd.errors import InvalidValue
from shepherd.presentation.text import one_line
from shepherd.runtime.agent.task import prompted_agent
from shepherd.runtime.task import Task
from shepherd.sandbox.images.source import parse_map
from shepherd.suites import Example, HarborSuite, TerminalSuite
from shepherd.suites.evaluation import check_agent
from shepherd.suites.example import usable
from shepherd.training import backends

_GENERATED = re.compile(r"terminal:(\d+)")
_TRAINING_TASKS = 2000
_MAX_TURNS = 8


def _tasks(args: Namespace, given: str, count: int, split: str) -> list[Example]:
    if level := _GENERATED.fullmatch(given):
        return TerminalSuite(int(level[1]), count, split, split=split).examples()
    if not os.path.isdir(given):
        raise InvalidValue(
            f"{given!r} names no tasks.",
            hint="Give terminal:1 to terminal:4, or a directory of Harbor tasks.",
        )
    return usable(HarborSuite(given, image=args.image, map=parse_map(args.image_map)).examples())


def _agent(args: Namespace) -> Task:
    level, options = _GENERATED.fullmatch(args.tasks), task_options(args)
    if args.agent:
        agent = agent_named(args.agent)
    elif level:
        agent = TerminalSuite(int(level[1])).agent()
    else:
        agent = prompted_agent().options(max_turns=_MAX_TURNS)
    check_agent(agent)
    return agent.options(
        **{name: value for name, value in options.items() if name not in ("seed", "temperature")}
    )


def _line(figures: dict[str, Any]) -> str:
    parts = [f"step {figures['step']}: {figures['tokens']:,} tokens"]
    if "reward" in figures:
        parts.append(f"reward {figures['reward']:.3f}, {figures['seconds']:.0f} s")
    if "held_out" in figures:
        errors = f" with {figures['held_out_errors']} left out" if figures.get("held_out_errors") else ""
        parts.append(f"held out {figures['held_out']:.3f}{errors}")
    if figures.get("errors"):
        parts.append(f"{figures['errors']} of {figures['rollouts']} left out ({figures['first_error']})")
    return one_line(", ".join(parts), 300)


@command
async def train(args: Namespace) -> None:
    if not (model := args.model or os.environ.get("SHEPHERD_MODEL")):
        raise InvalidValue("There is no model to train.", hint="Give --model hf:NAME or tinker:NAME.")
    given = {each.name: getattr(args, each.name, None) for each in fields(training.Settings)}
    if args.flat and args.branches:
        raise InvalidValue("--flat means no branches.", hint="Leave out one of --flat and --branches.")
    if args.flat:
        given["branches"] = 0
    settings = training.Settings(**{name: value for name, value in given.items() if value is not None})
    tasks = _tasks(args, args.tasks, _TRAINING_TASKS, "train")
    test = args.test or (args.tasks if _GENERATED.fullmatch(args.tasks) else None)
    held_out = _tasks(args, test, args.test_count or 32, "test")[: args.test_count] if test else []

    if args.estimate:
        roots = (settings.steps or 100) * settings.tasks_per_step * settings.roots
        estimates.show(args, estimates.for_train(settings.advisor if settings.branches else None, roots))
        return

    output = sys.stdout  # While Ray runs, its notices are kept off this.

    def on_step(figures: dict[str, Any]) -> None:
        with redirect_stdout(output):
            if args.json:
                say_json(figures)
            else:
                say(_line(figures))
        output.flush()

    backends.check(model, settings, is_remote=args.ray is not None)
    args.jobs = settings.jobs
    warn(f"{args.output}: {len(tasks):,} training tasks, and {len(held_out):,} held out.")
    try:
        async with executor_for(args) as executor:
            await training.train(
                model,
                _agent(args),
                tasks,
                args.output,
                settings,
                held_out=held_out,
                on_step=on_step,
                executor=executor,
                **sandbox_settings(args),
            )
    except asyncio.CancelledError:
        warn("Run the same command to carry on from the latest checkpoint.")
        raise
    trained = backends.trained_model(model, Path(args.output, "latest"))
    warn(f"The trained model is {trained}. In {args.output} are metrics.jsonl and curves.png.")
