"""train: Tree-GRPO or flat GRPO, on generated tasks or Harbor's."""

from __future__ import annotations

import asyncio
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from shepherd import training
from shepherd.cli import estimates, flags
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


def declare_train(parser: ArgumentParser) -> None:
    parser.add_argument(
        "tasks",
        metavar="TASKS",
        help="terminal:1 to terminal:4 for generated tasks, or a directory of Harbor tasks",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        required=True,
        help="where the checkpoint, the figures and the plot go",
    )
    parser.add_argument(
        "--test", metavar="TASKS", help="the held-out tasks (default: for generated tasks, others like them)"
    )
    parser.add_argument(
        "--test-count",
        metavar="N",
        type=flags.count,
        help="how many of those (default: 32 generated ones, or all)",
    )
    flags.add_agent(parser)
    parser.add_argument(
        "--steps", metavar="N", type=flags.count, help="end after this many batches (default: 100)"
    )
    parser.add_argument(
        "--tokens", metavar="N", type=flags.count, help="end once the model has generated this many tokens"
    )
    parser.add_argument("--tasks-per-step", metavar="N", type=flags.count, help="default: 2")
    parser.add_argument("--roots", metavar="G", type=flags.count, help="rollouts of each task (default: 8)")
    parser.add_argument(
        "--branches", metavar="K", type=flags.count, help="forks of each of those (default: 4)"
    )
    parser.add_argument("--flat", action="store_true", help="make no forks")
    parser.add_argument(
        "--choose",
        metavar="HOW",
        help="the turn to fork at: progress (the default), entropy, uniform or model",
    )
    parser.add_argument(
        "--credit",
        metavar="HOW",
        help="judge a prefix by nothing (siblings, the default), its root's reward (paper) or its tree's mean (value)",
    )
    parser.add_argument(
        "--prefix-weight",
        metavar="W",
        type=float,
        help="a factor for the advantage before a fork (default: 1)",
    )
    parser.add_argument("--advisor", metavar="M", help="the meta-agent's model, for --choose model")
    parser.add_argument(
        "--suggest", action="store_true", help="start one branch with the meta-agent's own action"
    )
    flags.add_estimate(parser)
    parser.add_argument("--learning-rate", metavar="R", type=float, help="default: 0.0005")
    parser.add_argument("--rank", metavar="N", type=flags.count, help="LoRA's rank (default: 8)")
    parser.add_argument(
        "--clip", metavar="E", type=float, help="how far a probability ratio may go from 1 (default: 0.2)"
    )
    parser.add_argument(
        "--epochs", metavar="N", type=flags.count, help="optimiser steps on each batch (default: 1)"
    )
    parser.add_argument(
        "--eval-every", metavar="N", type=flags.count, help="steps between evaluations (default: 10)"
    )
    parser.add_argument(
        "--save-every", metavar="N", type=flags.count, help="steps between checkpoints (default: 1)"
    )
    parser.add_argument(
        "--command-timeout",
        metavar="TIME",
        type=flags.seconds,
        help="for each of the model's commands (default: 60)",
    )
    parser.add_argument("--device", metavar="D", help="as in cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument(
        "--dtype", metavar="T", help="float32 or bfloat16 (default: on a GPU, the model's own)"
    )
    parser.add_argument(
        "-j", "--jobs", metavar="N", type=flags.count, help="rollouts at a time (default: 32)"
    )
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="do the rollouts on this Ray cluster, with a tinker: model"
    )
    parser.add_argument("--keep", action="store_true", help="keep each rollout as a branch, in DIR/rollouts")
    parser.add_argument("--report-to", metavar="WHERE", help="tensorboard (the default), wandb or none")
    parser.add_argument("--parquet", action="store_true", help="write each batch to DIR/batches")
    flags.add_harbor_image(parser)
    flags.add_prompting(parser)
    flags.add_model(parser)
    flags.add_sampling(parser)
    parser.add_argument("--json", action="store_true", help="print each step as a line of JSON")
    flags.add_sandbox(parser)
    parser.set_defaults(run=train)
    parser.epilog = "Example: shepherd train terminal:1 --model hf:HuggingFaceTB/SmolLM2-135M-Instruct -o run"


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
