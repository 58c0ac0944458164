"""Completion in the user's shell, which calls this program again at each Tab."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping

import argcomplete

from shepherd.errors import ShepherdError


def declare_completion(parser: ArgumentParser) -> None:
    parser.add_argument("shell", metavar="SHELL", choices=("bash", "zsh", "fish"), help="bash, zsh or fish")
    parser.set_defaults(run=completion)
    parser.epilog = "Example: shepherd completion bash"


def completion(args: Namespace) -> None:
    print(argcomplete.shellcode(["shepherd"], shell=args.shell))


def _branches(parsed_args: Namespace, **_: object) -> list[str]:
    from shepherd.cli.project import open_store

    try:
        os.chdir(os.path.expanduser(parsed_args.directory or "."))
        with open_store() as store:
            return [branch.name for branch in store.refs.all()]
    except (ShepherdError, OSError):
        return []


def complete(parser: ArgumentParser, commands: Mapping[str, ArgumentParser]) -> None:
    """Answer the shell, and exit."""
    for action in (action for command in commands.values() for action in command._actions):
        if action.metavar in ("BRANCH", "REF"):
            vars(action)["completer"] = _branches
    argcomplete.autocomplete(parser, always_complete_options=False)
