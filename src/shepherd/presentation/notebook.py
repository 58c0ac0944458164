"""Logs, commits and diffs as HTML for a notebook. The colours suit light and dark themes alike."""

from __future__ import annotations

from html import escape

from shepherd.presentation.overview import went_wrong
from shepherd.presentation.summary import spending, summary
from shepherd.presentation.text import one_line, safe, shortened
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.display import to_html
from shepherd.trace.events import ModelOutcome, ShellOutcome, WrapOutcome
from shepherd.trace.merging.diff import Diff

_STEPS, _FILES, _CHARACTERS = 30, 20, 5000
_TINTS = {"+": "background:#2da44e33", "-": "background:#cf222e33", "@": "opacity:.6"}


def _text(text: str) -> str:
    return escape(safe(text))


def _block(html: str) -> str:
    return f'<pre style="white-space:pre-wrap;margin:.3em 0">{html}</pre>'


def _framed(*parts: str) -> str:
    """Wrap the parts in a block, whose classes keep a notebook from reading dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


@to_html.register(Diff)
def diff_html(diff: Diff) -> str:
    parts = []
    for change in diff.own[:_FILES]:
        patch = shortened(diff.patch_of(change), _CHARACTERS)
        lines = patch[patch.find("\n@@ ") + 1 or patch.find("\n") + 1 :].rstrip("\n").split("\n")
        shown = "".join(f'<div style="{_TINTS.get(line[:1], "")}">{_text(line)}</div>' for line in lines)
        parts.append(f"<div><b>{_text(change.path)}</b> {change.status}</div>{_block(shown)}")
    if not parts:
        parts.append("No file of the project changed.")
    if len(diff.own) > _FILES:
        parts.append(f"And {len(diff.own) - _FILES:,} more files.")
    return _framed(*parts)


@to_html.register(Commit)
def commit_html(commit: Commit, parent: Commit | None) -> str:
    event, text = commit.event, summary(commit.event)
    if isinstance(event, ShellOutcome | WrapOutcome) and not event.error:
        text = f"{event.stdout}{event.stderr}[{summary(event.replace(stdout='', stderr=''))}]"
    elif isinstance(event, ModelOutcome):
        text += f"\n{spending(commit.usage)}"
    heading = f"<div><b>{event.kind}</b> <code>{commit.id[:10]}</code> step {commit.index}</div>"
    diff = commit.diff(parent) if parent else None
    changes = diff_html(diff) if diff is not None and diff.own else ""
    return _framed(heading, _block(_text(shortened(text.rstrip(), _CHARACTERS))), changes)


def log_html(name: str, graph: Graph, head: Commit) -> str:
    first = max(head.index + 1 - _STEPS, 0)
    rows = []
    for commit in graph.log(head.seq, first):
        style = "text-align:left;color:#e5534b" if went_wrong(commit.event) else "text-align:left"
        cells = (str(commit.index), commit.id[:10], commit.event.kind, one_line(summary(commit.event), 120))
        rows.append("".join(f'<td style="{style}">{escape(cell)}</td>' for cell in cells))
    steps = f"{head.index:,} steps"
    if first:
        steps += f", the last {_STEPS} shown"
    facts = [steps, spending(graph.usage(head.seq))]
    heading = f"<div><b>{_text(name)}</b>: {'; '.join(filter(None, facts))}</div>"
    return _framed(heading, "<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>")
