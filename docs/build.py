"""Builds the manual into site/. It fails on a broken link, a page that is in no section, or a public name left out."""

import html
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import reference
from sphinx.cmd.build import build_main

TOP = Path(__file__).resolve().parent.parent
SITE = TOP / "site"
SECTIONS = {
    "Tutorial": "tutorial",
    "How-to guides": "wrapping agent-setup viewer your-files meta-agents supervisor optimizer training evaluation "
    "integrations container",
    "Reference": "cli api tasks agent determinism models sandbox processes images gateway store",
    "Design": "concepts architecture proofs benchmarks paper",
}


def _contents(generated: list[str]) -> str:
    sections = {title: [f"docs/{name}" for name in names.split()] for title, names in SECTIONS.items()}
    sections["Reference from the source"] = generated
    sections["The project"] = ["CHANGELOG", "CONTRIBUTING", "SECURITY"]
    trees = (
        "\n".join(["```{toctree}", ":hidden:", f":caption: {title}", *pages, "```"])
        for title, pages in sections.items()
    )
    return "\n\n".join(trees)


def _assemble(sources: Path) -> None:
    """The pages keep their places in the repository, so that one link serves both. The README is the first page."""
    for name in ("docs", "examples", "benchmarks"):
        shutil.copytree(TOP / name, sources / name)
    shutil.copytree(TOP / "lean", sources / "lean", ignore=shutil.ignore_patterns(".lake"))
    for name in ("CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md", "Dockerfile", "LICENSE"):
        shutil.copy(TOP / name, sources)
    (sources / "reference").mkdir()
    generated = []
    for name, text in reference.pages():
        (sources / "reference" / f"{name}.rst").write_text(text)
        generated.append(f"reference/{name}")
    (sources / "index.md").write_text(f"{(TOP / 'README.md').read_text()}\n{_contents(generated)}\n")


def _names_in(line: str) -> list[str]:
    """The Python names that a line of the public surface pins."""
    first, *rest = re.sub(r"^async | \(\S+\)", "", line).split()
    return [f"{first[:-1]}.{field}" for field in rest] if first.endswith(":") else [first.partition("(")[0]]


def left_out() -> list[str]:
    """The lines of the public surface for which the built site has no entry."""
    built = {path.stem: html.unescape(path.read_text()) for path in SITE.glob("*/*.html")}
    anchors = [
        each for text in built.values() for each in re.findall(r'id="(?:module-)?(shepherd[\w.]*)"', text)
    ]
    # The surface names events and results without their modules.
    described = {*anchors, *(".".join(each.split(".")[-2:]) for each in anchors)}
    helps = dict(re.findall(r"usage: shepherd (\w+)(.*?)</pre>", built["commands"], re.DOTALL))

    def is_described(line: str) -> bool:
        match line.split():
            case ["shepherd", command, names, *_]:
                flags = [each for each in names.split("|") if each.startswith("-")]
                return command in helps and all(flag in helps[command] for flag in flags)
            case ["mcp", tool, *_] | ["async", "mcp", tool, *_]:
                return f"{tool.partition('(')[0]}(" in built["integrations"]
        return described.issuperset(_names_in(line))

    return [line for line in reference.SURFACE if not is_described(line)]


def main() -> int:
    os.environ |= {"COLUMNS": "100", "NO_COLOR": "1"}  # These decide how the commands' help is laid out.
    shutil.rmtree(SITE, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        _assemble(sources := Path(scratch, "sources"))
        flags = ["--quiet", "--fail-on-warning", "--doctree-dir", f"{scratch}/doctrees"]
        status = build_main([*flags, "--conf-dir", str(TOP / "docs"), str(sources), str(SITE)])
    missing = left_out()
    for line in missing:
        print(f"The reference leaves out: {line}", file=sys.stderr)
    print(f"The manual is at {SITE / 'index.html'}")
    return status or len(missing) > 0


if __name__ == "__main__":
    sys.exit(main())
