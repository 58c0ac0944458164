"""eval: scoring an agent on a suite."""

from __future__ import annotations

import asyncio
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from shepherd.cli import estimates, flags, terminal, views
from shepherd.cli.printers import Reporter
from shepherd.cli.sessions import command, executor_for, session_for
from shepherd.cli.tasks import agent_of, named_task
from shepherd.cli.terminal import say, say_json, warn
from shepherd.errors import InvalidValue
from shepherd.presentation import overview
from shepherd.presentation.summary import cost
from shepherd.presentation.text import one_line
from shepherd.runtime.task import Task
from shepherd.sandbox.images.source import parse_map
from shepherd.suites.cooperbench.settings import Setting
from shepherd.suites.cooperbench.suite import CooperSuite
from shepherd.suites.evaluation import Evaluation, check_agent
from shepherd.suites.example import Example
from shepherd.suites.harbor import HarborSuite
from shepherd.suites.report import Report, Trial
from shepherd.suites.trial import Agent

_COOPERBENCH = ("setting", "pairs", "rule", "supervisor", "policy", "check")
_HOW_TO_SAVE = "Save one with `shepherd eval ... --json > FILE`."
_ACTIONS = ("inject", "handoff", "discard")


def _agent(args: Namespace) -> Agent:
    if args.agent in ("oracle", "nop"):
        return check_agent(args.agent)
    return check_agent(agent_of(args))


def _suites(args: Namespace) -> dict[str, Sequence[Example]]:
    """The examples of each evaluation that is asked for, by its setting, which for Harbor is empty."""
    images: dict[str, Any] = {"image": args.image, "map": parse_map(args.image_map), "build": args.build}
    given = {name: value for name in _COOPERBENCH if (value := getattr(args, name)) is not None}
    found: dict[str, Sequence[Example]] = {}
    if args.suite == "harbor":
        if given:
            raise InvalidValue(f"--{next(iter(given))} is for cooperbench.", hint="Leave it out.")
        suite = HarborSuite(args.tasks, **images)
        found[""] = suite.examples()
        if args.image and any(suite.directory.rglob("environment/Dockerfile")):
            warn(
                "With --image, Dockerfiles are not built. To build them on that image, use --image-map '*=IMAGE'."
            )
    else:
        settings = given.pop("setting", get_args(Setting))
        given["policy"] = named_task(args.policy)
        found = {each: CooperSuite(args.tasks, each, **given, **images).examples() for each in settings}
    for setting, examples in found.items():
        found[setting] = [
            each for each in examples if any(fnmatchcase(each.name, only) for only in args.only or ["*"])
        ]
        if not found[setting]:
            example = f", as in {examples[0].name}" if examples else ""
            raise InvalidValue(f"No task is left to evaluate. --only takes patterns of whole names{example}.")
    return found


def _progress(reporter: Reporter, total: int) -> Callable[[Trial, bool], None]:
    numbers = count(1)

    def on_trial(trial: Trial, earlier: bool) -> None:
        reporter.clear()
        result = f"error: {trial.error}" if trial.reward is None else f"{trial.reward:g}"
        reason = "from an earlier run" if earlier else trial.stopped
        note = f" ({reason})" if reason else ""
        warn(one_line(f"[{next(numbers)}/{total}] {trial.example} #{trial.attempt}: {result}{note}", 300))

    return on_trial


def declare_eval(parser: ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        metavar="FORMAT",
        choices=("harbor", "cooperbench"),
        help="harbor, as in Terminal-Bench 2, or cooperbench",
    )
    parser.add_argument("tasks", metavar="DIR", help="a task, or a directory of them")
    parser.add_argument("--agent", metavar="A", help=f"oracle, nop, {flags.AGENT_HELP}")
    parser.add_argument(
        "-k", "--attempts", metavar="N", type=flags.count, default=1, help="trials of each task (default: 1)"
    )
    parser.add_argument(
        "--name", metavar="NAME", help="what the trials' branches start with; a new one evaluates afresh"
    )
    parser.add_argument("--image", metavar="IMAGE", help="run every task in this image, in place of its own")
    flags.add_image_map(parser)
    parser.add_argument(
        "--build", action="store_true", help="build a task's Dockerfile even if it names a ready image"
    )
    parser.add_argument(
        "--only", metavar="PATTERN", action="append", help="evaluate only the tasks whose names match"
    )
    parser.add_argument(
        "--setting",
        metavar="S",
        choices=("solo", "parallel", "coop", "supervised"),
        action="append",
        help="for cooperbench: solo, parallel, coop or supervised (default: each in turn)",
    )
    parser.add_argument(
        "--pairs", metavar="WHICH", help="for cooperbench: all (the default), conflicting, lite or flash"
    )
    parser.add_argument(
        "--rule", metavar="VERSION", help="for cooperbench: score as 0.0.29 (the default) or 0.0.14 does"
    )
    parser.add_argument(
        "--against", metavar="FILE", help="compare, task by task, with a result that was saved from --json"
    )
    flags.add_estimate(parser)
    flags.add_supervising(parser)
    flags.add_executor(parser)
    flags.add_prompting(parser)
    flags.add_model(parser)
    flags.add_sampling(parser)
    flags.add_json(parser)
    flags.add_sandbox(parser)
    parser.set_defaults(run=eval)
    parser.epilog = "Example: shepherd eval harbor tasks/ --agent claude -k 3"


@command
async def eval(args: Namespace) -> int:
    agent, suites = _agent(args), _suites(args)
    earlier = _read_reports(args.against) if args.against else {}
    if args.estimate:
        estimates.show(args, estimates.for_eval(args, agent, suites))
        return 0
    reporter, reports = Reporter(), {}
    async with (
        session_for(args, reporter, create=True) as session,
        executor_for(args) as executor,
    ):
        if args.ray is None and isinstance(agent, Task):
            session.check_model(agent, args.model)
        for setting, examples in suites.items():
            evaluation = Evaluation(session, examples, agent, args.model, args.name)
            if setting:
                evaluation.name += f"/{setting}"
            total = len(examples) * args.attempts
            warn(f"{evaluation.name}: {total} trials, {executor.jobs} at a time.")
            try:
                reports[setting] = await evaluation.run(args.attempts, executor, _progress(reporter, total))
            except asyncio.CancelledError:
                reporter.clear()
                warn("Nothing recorded is lost. Run the same command to carry on.")
                raise
    pairs = {each: earlier.get(each) or next(iter(earlier.values())) for each in reports if earlier}
    comparisons = {each: reports[each].compare(other) for each, other in pairs.items()}
    if args.json:
        data = {setting: _json_report(setting, report) for setting, report in reports.items()}
        for setting, comparison in comparisons.items():
            data[setting]["against"] = {"name": pairs[setting].name, **asdict(comparison)}
        say_json({"settings": data} if len(data) > 1 else data.popitem()[1])
    else:
        _show(reports)
        for setting, comparison in comparisons.items():
            say(f"\n{reports[setting].name} less {pairs[setting].name}: {comparison}.")
    return 0 if all(report.rewards for report in reports.values()) else 1


class _SavedTrial(Struct):
    example: str
    attempt: int
    reward: float | None


class _Saved(Struct):
    """What `--json` prints: one result, or one for each setting."""

    name: str = ""
    results: list[_SavedTrial] = []
    settings: dict[str, _Saved] = {}


def _read_reports(file: str) -> dict[str, Report]:
    try:
        saved = msgspec.convert(json.loads(Path(file).read_bytes()), _Saved)
    except (OSError, ValueError) as error:
        raise InvalidValue(f"Cannot read the result {file}: {error}.", hint=_HOW_TO_SAVE) from None
    if not (saved.results or saved.settings):
        raise InvalidValue(f"{file} holds no trials.", hint=_HOW_TO_SAVE)
    return {
        setting: Report(
            each.name, [Trial(one.example, one.attempt, reward=one.reward) for one in each.results]
        )
        for setting, each in (saved.settings or {"": saved}).items()
    }


def _action_shares(report: Report) -> dict[str, float]:
    """For each action, the share of the scored pairs on which it was taken."""
    taken = [trial.details.get("actions", ()) for trial in report.trials if trial.reward is not None]
    return {kind: sum(kind in each for each in taken) / max(len(taken), 1) for kind in _ACTIONS}


def _json_report(setting: str, report: Report) -> dict[str, Any]:
    rule = next((trial.details["rule"] for trial in report.trials if "rule" in trial.details), None)
    pairs = {
        "setting": setting,
        "rule": rule,
        "pass_rate": report.mean_reward,
        "action_shares": _action_shares(report),
    }
    return {
        **_summary(report),
        **(pairs if setting else {}),
        "provenance": report.provenance,
        "examples": [_summary(each) for each in report.by_example().values()],
        "results": [{**vars(trial), "usage": overview.usage_data(trial.usage)} for trial in report.trials],
    }


def _summary(report: Report) -> dict[str, Any]:
    return {
        "name": report.name,
        "mean_reward": report.mean_reward,
        "interval": report.interval,
        "trials": len(report.trials),
        "errors": len(report.errors),
        "mean_seconds": report.mean_seconds,
        "cost": report.usage.cost,
        "usage": overview.usage_data(report.usage),
    }


def _row(name: str, report: Report) -> Sequence[str]:
    mean, interval, usage = report.mean_reward, report.interval, report.usage
    return (
        name,
        str(len(report.trials)),
        str(len(report.errors)),
        "-" if mean is None else f"{mean:.3f}",
        "-" if interval is None else "{:.2f} to {:.2f}".format(*interval),
        f"{report.mean_seconds:.1f}",
        f"{usage.total_tokens:,}" if usage.total_tokens else "-",
        cost(usage),
    )


def _show(reports: dict[str, Report]) -> None:
    heading = ("TRIALS", "ERRORS", "REWARD", "95% INTERVAL", "SECONDS", "TOKENS", "COST")
    if report := reports.get(""):
        rows = [_row(views.quoted(name), each) for name, each in report.by_example().items()]
        terminal.say_table([("TASK", *heading), *rows, _row("all", report)])
    else:
        rows = [
            (*_row(name, each), *(f"{share:.0%}" for share in _action_shares(each).values()))
            for name, each in reports.items()
        ]
        titles = (title.replace("REWARD", "PASS RATE") for title in heading)
        terminal.say_table([("SETTING", *titles, *map(str.upper, _ACTIONS)), *rows])
    whole = Report("", [trial for each in reports.values() for trial in each.trials])
    for rule in {trial.details["rule"] for trial in whole.trials if "rule" in trial.details}:
        say(f"Scored by the rule of CooperBench {rule}.")
    for example, error in dict.fromkeys((trial.example, trial.error) for trial in whole.errors):
        say(f"\n{example}: {error}")
    if whole.errors:
        say("\nErrors are left out of the rewards. Run the same command to try those trials again.")
    if branch := next((trial.branch for trial in whole.trials if trial.branch), None):
        say(f"\nEach trial is a branch, labelled with its tests' output: see `shepherd show {branch}`.")
