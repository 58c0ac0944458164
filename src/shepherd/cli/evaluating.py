"""eval: scoring an agent on a suite."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from shepherd.cli import terminal, views
from shepherd.cli.narrator import Reporter
from shepherd.cli.running import load_task_file, task_options
from shepherd.cli.sessions import command, session_for
from shepherd.cli.terminal import say, say_json, warn
from shepherd.runtime.defined import prompted_agent
from shepherd.runtime.executor import Executor
from shepherd.sandbox.images.source import parse_map
from shepherd.suites.evaluation import Evaluation, check_agent
from shepherd.suites.harbor import HarborSuite
from shepherd.suites.report import Report, Trial
from shepherd.suites.trial import Agent


def _agent(args: Namespace) -> Agent:
    if args.agent in ("oracle", "nop"):
        return check_agent(args.agent)
    task = prompted_agent() if args.agent is None else load_task_file(args.agent)
    return check_agent(task.options(**task_options(args)))


def _executor(args: Namespace) -> Executor:
    if args.ray is None:
        return Executor(args.jobs)
    from shepherd.bridges.ray import RayExecutor

    return RayExecutor(args.ray, args.jobs)


@command
async def eval(args: Namespace) -> int:
    suite = HarborSuite(args.tasks, image=args.image, map=parse_map(args.image_map), build=args.build)
    agent, examples, done = _agent(args), suite.examples(), []
    if args.image and any(suite.directory.rglob("environment/Dockerfile")):
        warn(
            "With --image, Dockerfiles are not built. To build them on that image, use --image-map '*=IMAGE'."
        )

    def on_trial(trial: Trial, earlier: bool) -> None:
        done.append(trial)
        reporter.clear()
        result = f"error: {trial.error}" if trial.reward is None else f"{trial.reward:g}"
        note = " (from an earlier run)" if earlier else f" ({trial.stopped})" if trial.stopped else ""
        place = f"[{len(done)}/{len(examples) * args.attempts}] {trial.example} #{trial.attempt}"
        warn(terminal.one_line(f"{place}: {result}{note}", 300))

    async with session_for(args, reporter := Reporter(), create=True) as session:
        evaluation = Evaluation(session, examples, agent, args.model, args.name)
        if args.ray is None:
            evaluation.check_model()
        async with _executor(args) as executor:
            warn(f"{evaluation.name}: {len(examples) * args.attempts} trials, {executor.jobs} at a time.")
            try:
                report = await evaluation.run(args.attempts, executor, on_trial)
            except BaseException as error:
                if not isinstance(error, Exception):
                    reporter.clear()
                    warn("Nothing recorded is lost. Run the same command to carry on.")
                raise
    if args.json:
        results = [{**vars(trial), "usage": views.usage_data(trial.usage)} for trial in report.trials]
        examples_data = [_summary(each) for each in report.by_example().values()]
        say_json({**_summary(report), "examples": examples_data, "results": results})
    else:
        _show(report)
    return 0 if report.rewards else 1


def _summary(report: Report) -> dict[str, Any]:
    return {
        "name": report.name,
        "mean_reward": report.mean_reward,
        "interval": report.interval,
        "trials": len(report.trials),
        "errors": len(report.errors),
        "cost": report.usage.cost,
        "usage": views.usage_data(report.usage),
    }


def _row(name: str, report: Report) -> Sequence[str]:
    mean, interval, usage = report.mean_reward, report.interval, report.usage
    return (
        name,
        str(len(report.trials)),
        str(len(report.errors)),
        "-" if mean is None else f"{mean:.3f}",
        "-" if interval is None else "{:.2f} to {:.2f}".format(*interval),
        f"{usage.total_tokens:,}" if usage.total_tokens else "-",
        terminal.cost(usage),
    )


def _show(report: Report) -> None:
    heading = ("TASK", "TRIALS", "ERRORS", "REWARD", "95% INTERVAL", "TOKENS", "COST")
    rows = [_row(views.quoted(name), each) for name, each in report.by_example().items()]
    terminal.say_table([heading, *rows, _row("all", report)])
    for example, error in dict.fromkeys((trial.example, trial.error) for trial in report.errors):
        say(f"\n{example}: {error}")
    if report.errors:
        say("\nErrors are left out of the rewards. Run the same command to try those trials again.")
    if branch := next((trial.branch for trial in report.trials if trial.branch), None):
        say(f"\nEach trial is a branch, labelled with its tests' output: see `shepherd show {branch}`.")
