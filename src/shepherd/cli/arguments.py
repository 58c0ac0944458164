"""Parsing the command line."""

from __future__ import annotations

import os
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter

from shepherd import __version__
from shepherd.cli.command_table import COMMANDS, GROUPS

_EPILOG = """\
REF is a branch, a unique prefix of a commit id, BRANCH@N (step N; @0 is the first, @-1 the last),
or BRANCH@tN (just before turn N).
Start with `shepherd demo`. `shepherd COMMAND --help` describes a command."""


def _overview() -> str:
    return "\n\n".join(
        "\n".join([f"{group}:", *(f"  {name:<12}{COMMANDS[name][1]}" for name in names.split())])
        for group, names in GROUPS.items()
    )


def _unknown(name: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, COMMANDS, n=1)
    advice = f"Did you mean {close[0]}?" if close else "See `shepherd --help`."
    return f"there is no command {name!r}. {advice}"


def _split_at_dashes(argv: list[str]) -> tuple[list[str], list[str]]:
    """Shepherd's own arguments, and the words of the command that `exec` or `wrap` is to run.

    argparse would drop every `--`, but those after the first belong to that command.
    """
    if "--" in argv:
        split = argv.index("--")
        if "exec" in argv[:split] or "wrap" in argv[:split]:
            return argv[:split], argv[split + 1 :]
    return argv, []


def parse(argv: list[str]) -> Namespace:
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
    own, words = _split_at_dashes(argv)
    completing = "_ARGCOMPLETE" in os.environ
    for name, (module, summary, *arguments) in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        command.set_defaults(module=module)
        if name in own or completing:  # Declaring every command's flags would slow each start.
            for names, settings in arguments:
                command.add_argument(*names, **settings)
    if completing:
        from shepherd.cli.completing import complete

        complete(parser, commands.choices.values())
    rest = own[2:] if own[:1] == ["-C"] else own
    if rest and rest[0] not in COMMANDS and not rest[0].startswith("-"):
        parser.error(_unknown(rest[0]))
    # argparse sees the placeholder CMD, which is then replaced with the real words.
    args, unknown = parser.parse_known_args([*own, "--", "CMD"] if words else own)
    if unknown:
        advice = "Put the command after --." if hasattr(args, "words") else "See --help."
        commands.choices.get(args.command, parser).error(f"cannot use {' '.join(unknown)}. {advice}")
    if words:
        args.words = [*getattr(args, "words", ())][:-1] + words
    if args.command is None:
        parser.print_help()
        parser.exit(2)
    return args
