"""The public surface is kept for good. `python tests/test_surface.py` prints it as it is now."""

import dataclasses
import inspect
import os
import re
import shlex
import subprocess
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
from helpers import SHEPHERD, cli

import shepherd as sp
from shepherd.bridges.mcp import _Tools
from shepherd.cli.arguments import parse, parsers
from shepherd.cli.index import COMMANDS
from shepherd.trace.merging.diff import Change, Diff

MODULES = ("shepherd", "shepherd.meta", "shepherd.meta.treerl", "shepherd.suites", "shepherd.training")
INTERNAL = {
    "Commit": "__init__ other_seq parent_seq root seq shell shell_key snapshot state",
    "ImageContent": "base64 data_url load_from",
    "Scope": "__init__",
    "Store": "branch",
    "Task": "__init__ carry_out perform register signature with_arguments without",
    "Tool": "__init__ perform register signature undo",
    "Diff": "__init__ changes own patch_of",
    "Change": "__init__ new old",
    "Example": "prepared",
    "Settings": "is_over",
    "Sampler": "_probed",
}
DOCS = Path(__file__).parent.parent / "docs"


def call(name, function):
    """Annotations are left out: they may be spelt anew."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    return "async " * inspect.iscoroutinefunction(function) + name + re.sub(r" at 0x\w+", "", text)


def members(name, kind):
    hidden = INTERNAL.get(kind.__name__, "").split()
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    if issubclass(kind, Exception):
        yield from (
            f"{name} is a {each.__name__}" for each in kind.__mro__[1:-3] if each.__name__ != "Interruption"
        )
        return
    if ordered := getattr(kind, "__struct_fields__", fields):
        yield f"{name}: {' '.join(each for each in ordered if each not in hidden)}"
    elif (
        "__init__" not in hidden
        and inspect.isfunction(kind.__init__)
        and not getattr(kind, "_is_protocol", False)
    ):
        yield call(name, kind)
    for member in dir(kind):
        if not member.startswith("_") and member not in (*hidden, *ordered):
            value = getattr(kind, member)
            yield call(f"{name}.{member}", value) if inspect.isfunction(value) else f"{name}.{member}"


def surface():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield call(name, value) if inspect.isfunction(value) else name
            yield from members(name, value) if inspect.isclass(value) else ()
    for kind in (Diff, Change):
        yield from members(kind.__name__, kind)
    for kind in get_args(sp.events.AnyEvent):
        yield from (
            f"{kind.__name__} ({kind.__struct_config__.tag}).{field}" for field in kind.__struct_fields__
        )
    for command, parser in parsers(*COMMANDS)[1].items():
        for action in parser._actions[1:]:  # The first is --help.
            names = "|".join(action.option_strings) or action.dest
            yield from (f"shepherd {command} {names} {choice}".rstrip() for choice in action.choices or [""])
    yield from (call(f"mcp {name}", tool) for name, tool in vars(_Tools).items() if not name.startswith("_"))


def test_nothing_is_taken_away_and_nothing_is_added_unnoticed():
    assert sorted(surface()) == (Path(__file__).parent / "surface.txt").read_text().splitlines()


def test_the_reference_names_all_of_it():
    names = [name for module in map(import_module, MODULES) for name in module.__all__]
    api, commands = ((DOCS / page).read_text() for page in ("api.md", "cli.md"))
    assert [name for name in names if not re.search(rf"`{name}[`(]", api)] == []
    assert [name for name in COMMANDS if not re.search(rf"(`|shepherd ){name}[` ]", commands)] == []


def test_each_command_has_an_example_that_parses():
    for name, parser in parsers(*COMMANDS)[1].items():
        example = parser.format_help().rpartition("Example: shepherd ")[2]
        assert parse(shlex.split(example)).command == name


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("re", "resume replay revert"), ("merge main --into f", "feature"), ("export main --format p", "patch")],
)
def test_bash_completes_commands_branches_and_choices(project, typed, offered):
    cli(project, "new", "feature")
    script = f"""
    eval "$(shepherd completion bash)"
    COMP_LINE="shepherd {typed}"; COMP_POINT=${{#COMP_LINE}}; COMP_TYPE=9
    $(complete -p shepherd | grep -o '_python[^ ]*') shepherd 2> /dev/null; echo ${{COMPREPLY[@]}}
    """
    path = f"{Path(SHEPHERD[0]).parent}:{os.environ['PATH']}"
    assert (
        subprocess.check_output(
            ["bash", "-c", script], cwd=project, env={**os.environ, "PATH": path}, text=True
        ).strip()
        == offered
    )


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
