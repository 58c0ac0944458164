"""The commands and their flags. Nothing heavy is imported here, so `--help` is quick."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter

from shepherd import __version__
from shepherd.cli.flags import (
    AGENT,
    BACKEND,
    BRANCH,
    CHECK,
    CONFLICT,
    EXECUTOR,
    IMAGE,
    IMAGE_MAP,
    JSON,
    MODEL,
    NAME,
    NEW_BRANCH,
    NOTE,
    PROMPTING,
    REF,
    SAMPLING,
    SANDBOX,
    SUPERVISING,
    TASK,
    TIMEOUT,
    WORDS,
    WORKER,
    count,
    duration,
    flag,
    value,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMATS = ("bundle", "patch", "git", "atif", "jsonl", "otel", "html")
_EPILOG = """\
REF is a branch, a unique prefix of a commit id, or BRANCH@N (step N; @0 is the first, @-1 the last).
Start with `shepherd demo`. `shepherd COMMAND --help` describes a command."""


# name: the module that implements it, its summary, and its arguments
COMMANDS: dict[str, tuple[Any, ...]] = {
    "demo": (
        "demo",
        "watch a meta-agent rescue a bad edit; needs no key or network",
        value("--keep", "DIR", "build the demo's project in this new directory, and keep it"),
    ),
    "doctor": ("doctor", "check that this host can run sandboxes", JSON),
    "run": (
        "running",
        "run an agent on a new branch of the current directory",
        value("what", "PROMPT", "what the agent is to do, or FILE.py:TASK"),
        value("--arg", "NAME=VALUE", "an argument of the task: text, or JSON", action="append", default=[]),
        WORKER,
        NAME,
        *PROMPTING,
        *IMAGE,
        *AGENT,
    ),
    "wrap": (
        "running",
        "run any agent's command on a new branch, and record its model calls",
        WORDS,
        NAME,
        value("--model", "M", "a model to answer in place of the agent's own, as in openai:NAME"),
        *IMAGE,
        *AGENT[1:],
    ),
    "resume": (
        "running",
        "carry on a branch's unfinished task",
        BRANCH,
        NOTE,
        TASK,
        value(
            "--unknown", "HOW", "retry or skip a tool call whose outcome was lost", choices=("retry", "skip")
        ),
        *AGENT,
    ),
    "replay": (
        "running",
        "check a run against its record offline, or try an edit of it",
        REF,
        TASK,
        flag("--reuse", "after the first difference, still reuse effects whose inputs are unchanged"),
        flag("--approve", "allow irreversible tools to run again"),
        value("--name", "BRANCH", "a name for the new branch"),
        *AGENT,
    ),
    "new": (
        "branching",
        "make a branch of the current directory",
        NEW_BRANCH,
        MODEL,
        *IMAGE,
        BACKEND,
        SANDBOX[-1],
        JSON,
    ),
    "exec": (
        "commands",
        "run a command on a branch, and record it",
        BRANCH,
        WORDS,
        TIMEOUT,
        *SANDBOX,
    ),
    "shell": ("commands", "open a shell on a branch or at a commit", REF, *SANDBOX),
    "ls": ("reading", "list the branches", JSON),
    "log": (
        "reading",
        "draw the history of a branch, or of all of them",
        value("ref", "REF", "default: every branch", nargs="?"),
        value("-n", "N", "show only the last N commits", type=count, dest="last"),
        flag("-f --follow", "keep printing new commits, until Ctrl-C or the branch is discarded"),
        flag("--json", "print one object a line, oldest first"),
    ),
    "show": (
        "reading",
        "show a commit, or with REF:PATH one of its files",
        REF,
        flag("--messages", "show the conversation up to the commit"),
        JSON,
    ),
    "diff": (
        "reading",
        "show a branch's changes, or those from one commit to another",
        REF,
        value("to", "REF", "the later commit", nargs="?"),
        flag("--name-status", "list the paths only"),
        flag("--ignored", "include .git, ignored paths and caches"),
        JSON,
    ),
    "fork": ("branching", "make a branch at any commit", REF, NEW_BRANCH, MODEL, NOTE, JSON),
    "revert": ("branching", "move a branch's files, shell and agent to a commit", BRANCH, REF, JSON),
    "discard": ("branching", "drop a branch; its commits stay readable", BRANCH, JSON),
    "merge": (
        "branching",
        "merge one branch into another",
        REF,
        value("--into", "BRANCH", "the branch that takes the changes", required=True),
        CONFLICT,
        JSON,
    ),
    "apply": (
        "branching",
        "merge a branch's changes into the real directory",
        BRANCH,
        flag("--undo", "take back the latest apply"),
        flag("--ignored", "write ignored paths too"),
        CONFLICT,
        JSON,
    ),
    "bisect": (
        "branching",
        "find the first step at which a check fails",
        REF,
        CHECK,
        value("--good", "REF", "an earlier step at which it passes (default: the first)"),
        TIMEOUT,
        JSON,
        *SANDBOX,
    ),
    "supervise": (
        "supervising",
        "run several agents at once, and bring their work to a merged, passing result",
        value("features", "PROMPT", "what each worker is to do; two or more", nargs="+"),
        NAME,
        WORKER,
        *SUPERVISING,
        value("--max-cost", "DOLLARS", "the most that the supervising model may spend", type=float),
        *IMAGE,
        *PROMPTING,
        *SAMPLING,
        flag("-q --quiet", "print only the report"),
        JSON,
        *SANDBOX,
    ),
    "eval": (
        "evaluating",
        "score an agent on a suite of tasks, or carry on doing so",
        value(
            "suite",
            "FORMAT",
            "harbor, as in Terminal-Bench 2, or cooperbench",
            choices=("harbor", "cooperbench"),
        ),
        value("tasks", "DIR", "a task, or a directory of them"),
        value("--agent", "A", f"oracle, nop, {WORKER[1]['help']}"),
        value("-k --attempts", "N", "trials of each task (default: 1)", type=count, default=1),
        value("--name", "NAME", "what the trials' branches start with; a new one evaluates afresh"),
        value("--image", "IMAGE", "run every task in this image, in place of its own"),
        IMAGE_MAP,
        flag("--build", "build a task's Dockerfile even if it names a ready image"),
        value("--only", "PATTERN", "evaluate only the tasks whose names match", action="append"),
        value(
            "--setting",
            "S",
            "for cooperbench: solo, parallel, coop or supervised (default: each in turn)",
            choices=("solo", "parallel", "coop", "supervised"),
            action="append",
        ),
        value("--pairs", "WHICH", "for cooperbench: all (the default), conflicting, lite or flash"),
        value("--rule", "VERSION", "for cooperbench: score as 0.0.29 (the default) or 0.0.14 does"),
        *SUPERVISING,
        *EXECUTOR,
        *PROMPTING,
        *SAMPLING,
        JSON,
        *SANDBOX,
    ),
    "optimize": (
        "optimizing",
        "improve a workflow on data, running only what each edit changes",
        value(
            "workflow", "WORKFLOW", "FILE.py:TASK, or the baseline of math, ifbench, hover or livecodebench"
        ),
        value("--data", "FILE", "JSONL, JSON or CSV, or a directory of Harbor tasks", required=True),
        value("--dev", "FILE", "the dev split (default: a part of the data)"),
        value("--test", "FILE", "the test split (default: a part of the data)"),
        value("--metric", "M", "exact (the default), contains, f1, number, a suite, or FILE.py:FUNCTION"),
        value(
            "--column",
            "NAME=HEADING",
            "where the data has an argument or the answer",
            action="append",
            default=[],
        ),
        value("--corpus", "FILE", "for hover: the documents to search"),
        value("--examples", "N", "use at most this many of each split", type=count),
        value(
            "--proposer", "P", "reflective (the default), few-shot or FILE.py:FUNCTION", default="reflective"
        ),
        value("--proposer-model", "M", "the reflective proposer's model (default: the workflow's)"),
        value("--max-candidates", "N", "how many edits to try (default: 20)", type=count, default=20),
        value("--max-cost", "DOLLARS", "end the search once it has spent this", type=float),
        value("--max-time", "TIME", "end the search after this long, as in 30m", type=duration),
        value("--name", "BRANCH", "the branch that takes the result; a new one searches afresh"),
        value("--image", "IMAGE", "run every Harbor task in this image, in place of its own"),
        IMAGE_MAP,
        *EXECUTOR,
        PROMPTING[1],
        *SAMPLING,
        TIMEOUT,
        JSON,
        *SANDBOX,
    ),
    "compress": (
        "optimizing",
        "find a run that passes a check in fewer model calls",
        REF,
        CHECK,
        value("--advisor", "M", "the model that looks for shortcuts (default: the agent's)"),
        value("--attempts", "N", "how many shortcuts to try (default: 1)", type=count, default=1),
        value("--name", "BRANCH", "a name for the shorter run"),
        TASK,
        MODEL,
        TIMEOUT,
        JSON,
        *SANDBOX,
    ),
    "train": (
        "training",
        "train a model with Tree-GRPO or flat GRPO, or carry on doing so",
        value("tasks", "TASKS", "terminal:1, 2 or 3 for generated tasks, or a directory of Harbor tasks"),
        value("-o --out", "DIR", "where the checkpoint, the figures and the plot go", required=True),
        value("--test", "TASKS", "the held-out tasks (default: for generated tasks, others like them)"),
        value("--test-count", "N", "how many of those (default: 32 generated ones, or all)", type=count),
        value("--agent", "FILE.py:TASK", "the agent (default: the built-in one)"),
        value("--steps", "N", "end after this many batches (default: 100)", type=count),
        value("--tokens", "N", "end once the model has generated this many tokens", type=count),
        value("--tasks-per-step", "N", "default: 2", type=count),
        value("--roots", "G", "rollouts of each task (default: 8)", type=count),
        value("--branches", "K", "forks of each of those (default: 4)", type=count),
        flag("--flat", "make no forks"),
        value("--choose", "HOW", "the turn to fork at: progress (the default), entropy, uniform or model"),
        value("--advisor", "M", "the meta-agent's model, for --choose model"),
        flag("--suggest", "start one branch with the meta-agent's own action"),
        value("--learning-rate", "R", "default: 0.0005", type=float),
        value("--rank", "N", "LoRA's rank (default: 8)", type=count),
        value("--clip", "E", "how far a probability ratio may go from 1 (default: 0.2)", type=float),
        value("--epochs", "N", "optimiser steps on each batch (default: 1)", type=count),
        value("--eval-every", "N", "steps between evaluations (default: 10)", type=count),
        value("--save-every", "N", "steps between checkpoints (default: 1)", type=count),
        value("--command-timeout", "SECONDS", "for each of the model's commands (default: 60)", type=float),
        value("--device", "D", "as in cpu or cuda:1 (default: a GPU if there is one)"),
        value("--dtype", "T", "float32 or bfloat16 (default: on a GPU, the model's own)"),
        value("-j --jobs", "N", "rollouts at a time (default: 32)", type=count),
        flag("--keep", "keep each rollout as a branch, in DIR/rollouts"),
        flag("--parquet", "write each batch to DIR/batches"),
        value("--image", "IMAGE", "run every Harbor task in this image, in place of its own"),
        IMAGE_MAP,
        *PROMPTING,
        *SAMPLING,
        flag("--json", "print each step as a line of JSON"),
        *SANDBOX,
    ),
    "fsck": ("upkeep", "check that every commit is whole", JSON),
    "gc": (
        "upkeep",
        "prune what no branch needs, and show the disk use",
        value(
            "--grace",
            "TIME",
            "spare what was made or dropped this recently (default: 14d)",
            type=duration,
            default="14d",
        ),
        flag("--cache", "empty the cache too; it is rebuilt as needed"),
        flag("--dry-run", "only report"),
        JSON,
    ),
    "export": (
        "exporting",
        "write a branch's changes or history in another format",
        REF,
        value(
            "--format",
            "F",
            f"{', '.join(FORMATS)} (default: bundle, for `shepherd import`)",
            choices=FORMATS,
            default="bundle",
        ),
        value("-o --output", "FILE", "default: standard output; for git, a new directory"),
        value(
            "--base",
            "REF",
            "for bundle, patch and git: what the receiver has already",
            action="append",
            default=[],
        ),
    ),
    "ui": (
        "serving",
        "show the trace in a browser, live, and fork, merge and apply from there",
        value("--port", "N", "default: any free one", type=count, default=0),
        flag("--open", "open the link in a browser too"),
        *SANDBOX,
    ),
    "completion": (
        "completing",
        "print the script that completes commands, flags and branches",
        value("shell", "SHELL", "bash, zsh or fish", choices=("bash", "zsh", "fish")),
    ),
    "mcp": ("serving", "serve the branches to an MCP client, on standard input and output", *SANDBOX),
    "import": (
        "exporting",
        "verify a bundle, and add its branch",
        value("file", "FILE", "the bundle, or - for standard input"),
        value("--name", "BRANCH", "default: the name that it had"),
        JSON,
    ),
}


def parse(argv: list[str]) -> Namespace:
    parser = ArgumentParser(
        prog="shepherd",
        description="Record an agent, fork it at any step, and carry on.",
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shepherd {__version__}")
    parser.add_argument("-C", dest="directory", metavar="DIR", help="work as if started in this directory")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands", prog="shepherd")
    # argparse drops every `--`, but those after the first belong to the command that `exec` or `wrap` runs.
    split = argv.index("--") if "--" in argv and {"exec", "wrap"} & {*argv[: argv.index("--")]} else len(argv)
    own, words, completing = argv[:split], argv[split + 1 :], "_ARGCOMPLETE" in os.environ
    for name, (module, summary, *arguments) in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        command.set_defaults(module=module)
        for names, settings in arguments if name in own or completing else ():
            command.add_argument(*names, **settings)
    if completing:
        from shepherd.cli.completing import complete

        complete(parser, commands.choices.values())
    args = parser.parse_args([*own, "--", "CMD"] if words else own)
    if words:
        args.words = [*getattr(args, "words", ())][:-1] + words
    if args.command is None:
        parser.print_help()
        parser.exit(2)
    return args
