"""The places in a workflow's source that can be given few-shot examples. The source is parsed, never run."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True, eq=False)
class Site:
    """A call of `sp.ask`, or the decorator of a task that has only a docstring."""

    node: ast.expr
    function: str
    fragments: tuple[str, ...]
    """Literal parts of its prompt."""
    is_agent: bool = False

    @property
    def _keyword(self) -> ast.keyword | None:
        return next((each for each in getattr(self.node, "keywords", ()) if each.arg == "examples"), None)

    @property
    def examples(self) -> Pairs:
        try:
            return [(a, b) for a, b in ast.literal_eval(self._keyword.value)] if self._keyword else []
        except (ValueError, TypeError):
            return []

    def fit(self, task: str, prompt: str) -> tuple[bool, int]:
        """How well a recorded call agrees with it. Nothing speaks for it at (False, 0)."""
        present = sum(len(each) for each in self.fragments if each in prompt)
        return self.function == task, present


def named(node: ast.expr, name: str) -> bool:
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", "")) == name


def _does_nothing(statement: ast.stmt) -> bool:
    """A docstring, `...` or `pass`. A task with only these is an agent."""
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Pass)


def is_agent(node: ast.AsyncFunctionDef | ast.FunctionDef | ast.ClassDef) -> bool:
    is_task = any(named(each, "task") for each in node.decorator_list)
    return is_task and bool(ast.get_docstring(node)) and all(map(_does_nothing, node.body))


def span(data: bytes, node: ast.expr | ast.keyword) -> tuple[int, int]:
    """Where a node starts and ends in its source, which is given as UTF-8."""
    lines = data.splitlines(keepends=True)
    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
    return start, sum(map(len, lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)


def _sites(node: ast.AST, function: str) -> Iterator[Site]:
    if isinstance(node, ast.AsyncFunctionDef | ast.FunctionDef):
        function = node.name
        if is_agent(node):
            yield from (Site(each, function, (), True) for each in node.decorator_list if named(each, "task"))
    elif isinstance(node, ast.Call) and named(node, "ask") and node.args:
        parts = (each.value for each in ast.walk(node.args[0]) if isinstance(each, ast.Constant))
        yield Site(node, function, tuple(part for part in parts if isinstance(part, str)))
    if not isinstance(node, ast.JoinedStr):  # A list of strings cannot be written inside an f-string.
        for child in ast.iter_child_nodes(node):
            yield from _sites(child, function)


def find(source: str) -> list[Site]:
    return list(_sites(ast.parse(source), ""))


def site_of(sites: Sequence[Site], task: str, prompt: str) -> Site | None:
    best = max(sites, key=lambda site: site.fit(task, prompt), default=None)
    return best if best and (len(sites) == 1 or best.fit(task, prompt) > (False, 0)) else None


def with_examples(source: str, examples: Mapping[Site, Pairs]) -> str:
    """The source with these sites' examples set, and the rest of it as it was."""
    data = source.encode()
    lines, newline = data.splitlines(keepends=True), "\r\n" if "\r\n" in source else "\n"

    changes = []
    for site, pairs in examples.items():
        line, node = lines[site.node.lineno - 1], site.node
        indent = newline + line[: len(line) - len(line.lstrip())].decode()
        listed = "examples=[" + "".join(f"{indent}    {pair!r}," for pair in pairs) + f"{indent}]"
        start, end = span(data, node)
        if old := site._keyword:
            changes.append((*span(data, old), listed))
        elif not isinstance(node, ast.Call):
            changes.append((end, end, f"({listed})"))
        else:  # Before the closing bracket, whatever brackets, commas and comments stand there.
            try:
                ast.parse(b"(" + data[start : end - 1] + b", _=0))")
                listed = f", {listed}"
            except SyntaxError:
                pass
            changes.append((end - 1, end - 1, listed))
    for start, end, text in sorted(changes, reverse=True):
        data = data[:start] + text.encode() + data[end:]
    return data.decode()
