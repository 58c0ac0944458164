"""Parsing the command line. Only the module of the command that was typed is imported."""

from __future__ import annotations

import os
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from importlib import import_module

from shepherd import __version__
from shepherd.cli.index import COMMANDS, GROUPS

_EPILOG = """\
REF is a branch, a unique prefix of a commit id, BRANCH@N (step N; @0 is the first, @-1 the last),
or BRANCH@tN (just before turn N).
Start with `shepherd demo`. `shepherd COMMAND --help` describes a command, with an example."""


def _overview() -> str:
    return "\n\n".join(
        "\n".join([f"{heading}:", *(f"  {name:<12}{summary}" for name, (_, summary) in group.items())])
        for heading, group in GROUPS.items()
    )


def _unknown(name: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, COMMANDS, n=1)
    advice = f"Did you mean {close[0]}?" if close else "See `shepherd --help`."
    return f"there is no command {name!r}. {advice}"


def command_in(argv: list[str]) -> str | None:
    """The first word that is neither a flag nor the value of -C."""
    pairs = zip(["", *argv], argv, strict=False)
    return next((word for before, word in pairs if before != "-C" and not word.startswith("-")), None)


def _split_at_dashes(argv: list[str]) -> tuple[list[str], list[str]]:
    """Shepherd's own arguments, and the words of the command that `exec` or `wrap` is to run.

    argparse would drop every `--`, but those after the first belong to that command.
    """
    if "--" in argv and command_in(argv) in ("exec", "wrap"):
        split = argv.index("--")
        return argv[:split], argv[split + 1 :]
    return argv, []


def parsers(*declared: str | None) -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """The program's parser, and that of each command. Only the `declared` commands get their flags."""
    parser = ArgumentParser(
        prog="shepherd",
        description="Record an agent, fork it at any step, and carry on.",
        usage="shepherd [-C DIR] COMMAND ...",
        epilog=f"{_overview()}\n\n{_EPILOG}",
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shepherd {__version__}")
    parser.add_argument("-C", dest="directory", metavar="DIR", help="work as if started in this directory")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", help=SUPPRESS, prog="shepherd")
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name in declared:
            getattr(import_module(f"shepherd.cli.{module}"), f"declare_{name}")(command)
    return parser, commands.choices


def parse(argv: list[str]) -> Namespace:
    if "_ARGCOMPLETE" in os.environ:
        from shepherd.cli.completing import complete

        complete(*parsers(*os.environ.get("COMP_LINE", "").split()))
    name = command_in(argv)
    parser, commands = parsers(name)
    if name is not None and name not in COMMANDS and argv[0] not in ("-h", "--help", "--version"):
        parser.error(_unknown(name))
    own, words = _split_at_dashes(argv)
    # argparse sees the placeholder CMD, which is then replaced with the real words.
    args, unknown = parser.parse_known_args([*own, "--", "CMD"] if words else own)
    if unknown:
        advice = "Put the command after --." if hasattr(args, "words") else "See --help."
        commands.get(args.command, parser).error(f"cannot use {' '.join(unknown)}. {advice}")
    if words:
        args.words = args.words[:-1] + words
    if args.command is None:
        parser.print_help()
        parser.exit(2)
    return args
