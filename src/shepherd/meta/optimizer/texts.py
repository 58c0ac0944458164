"""The texts of a candidate that tell a model what to do: prompts in Python source, and whole files of prose."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from shepherd.meta.optimizer.records import Candidate
from shepherd.meta.optimizer.sites import is_agent, named, span

_PROSE = (".md", ".mdc", ".txt", ".prompt")


@dataclass(frozen=True)
class Text:
    path: str
    """Empty for the workflow's own file."""
    content: str
    """The whole file."""
    label: str
    node: ast.Constant | ast.JoinedStr | None = None
    """The string in the source, unless the text is the whole file."""
    blanks: dict[str, ast.expr] = field(default_factory=dict)
    """The parts of an f-string that are filled in, by how `value` shows them."""

    @property
    def value(self) -> str:
        if self.node is None:
            return self.content
        parts = self.node.values if isinstance(self.node, ast.JoinedStr) else [self.node]
        return "".join(str(each.value) if isinstance(each, ast.Constant) else _blank(each) for each in parts)

    def replaced(self, new: str) -> str:
        """The file with this text in the old one's place. A blank that it lacks is added at its end."""
        if self.node is None:
            return new.rstrip("\n") + "\n"
        literal = repr(new)
        if self.blanks:
            new += "".join(f"\n\n{blank}" for blank in self.blanks if blank not in new)
            parts = filter(None, re.split(f"({'|'.join(map(re.escape, self.blanks))})", new))
            literal = ast.unparse(
                ast.JoinedStr([self.blanks.get(each) or ast.Constant(each) for each in parts])
            )
        data = self.content.encode()
        start, end = span(data, self.node)
        return (data[:start] + literal.encode() + data[end:]).decode()


def _blank(node: ast.expr) -> str:
    return f"{{{ast.unparse(getattr(node, 'value', node))}}}"


def _prompts(node: ast.AST, owner: str) -> Iterator[tuple[str, ast.expr]]:
    """Of a call of `ask`, its system prompt or else its prompt. The docstrings of agents and of DSPy's signatures."""
    if isinstance(node, ast.AsyncFunctionDef | ast.FunctionDef | ast.ClassDef):
        owner = node.name
        is_signature = isinstance(node, ast.ClassDef) and any(named(base, "Signature") for base in node.bases)
        if (is_signature or is_agent(node)) and isinstance(first := node.body[0], ast.Expr):
            yield owner, first.value
    elif isinstance(node, ast.Call) and named(node, "ask") and node.args:
        yield owner, next((each.value for each in node.keywords if each.arg == "system"), node.args[0])
    if not isinstance(node, ast.JoinedStr):
        for child in ast.iter_child_nodes(node):
            yield from _prompts(child, owner)


def _in_source(path: str, source: str) -> Iterator[Text]:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    assignments = (each for each in module.body if isinstance(each, ast.Assign))
    constants = {ast.unparse(each.targets[0]): each.value for each in assignments}
    for owner, node in _prompts(module, ""):
        node = constants.get(node.id, node) if isinstance(node, ast.Name) else node
        if isinstance(node, ast.JoinedStr):
            blanks = {_blank(each): each for each in node.values if not isinstance(each, ast.Constant)}
            yield Text(path, source, owner, node, blanks)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield Text(path, source, owner, node)


def texts_of(candidate: Candidate) -> list[Text]:
    found = list(_in_source("", candidate.source))
    for path, content in sorted(candidate.files.items()):
        if path.endswith(".py"):
            found += _in_source(path, content)
        elif path.lower().endswith(_PROSE):
            found.append(Text(path, content, path))
    return found
