"""HoVer, scored on retrieval: a claim passes if every document that supports it was found."""

from __future__ import annotations

import asyncio
import os
import re
import threading
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from shepherd.extras import needed
from shepherd.runtime.scope import Scope
from shepherd.runtime.task import Task
from shepherd.runtime.tool import tool
from shepherd.suites.data.question import DataSuite, Question
from shepherd.suites.example import Example, Score, instructed
from shepherd.suites.tables import Record, read_rows
from shepherd.trace.layout import PathLike

HITS = 7
MOST_TITLES = 3 * HITS
_building = threading.Lock()


class _Index:
    def __init__(self, corpus: str) -> None:
        self._bm25s = needed("bm25s", "suites")
        self._documents = [
            {
                "title": str(row["title"]),
                "text": " ".join(row["text"]) if isinstance(row["text"], list) else str(row["text"]),
            }
            for row in read_rows(corpus, ("title", "text"))
        ]
        self._model = self._bm25s.BM25(k1=0.9, b=0.4)
        texts = [f"{each['title']} {each['text']}" for each in self._documents]
        self._model.index(self._bm25s.tokenize(texts, show_progress=False), show_progress=False)

    def search(self, query: str) -> list[dict[str, str]]:
        words = self._bm25s.tokenize(query, return_ids=False, show_progress=False)
        if not words[0]:
            return []
        found, scores = self._model.retrieve(words, k=min(HITS, len(self._documents)), show_progress=False)
        return [
            self._documents[number] for number, score in zip(found[0], scores[0], strict=True) if score > 0
        ]


@lru_cache(maxsize=1)
def _built(corpus: str, modified: float) -> _Index:
    """`modified` is only part of the cache's key, so that a changed corpus is indexed again."""
    return _Index(corpus)


def _index(corpus: str) -> _Index:
    with _building:
        return _built(corpus, os.path.getmtime(corpus) if os.path.exists(corpus) else 0)


def _plain(title: str) -> list[str]:
    words = re.sub(r"[^\w\s]", "", unicodedata.normalize("NFD", title).casefold()).split()
    return [word for word in words if word not in ("a", "an", "the")]


@dataclass(frozen=True, kw_only=True)
class Claim(Question):
    corpus: str
    titles: tuple[str, ...]

    def task(self, agent: Task) -> Task:
        @tool(tier="pure")
        async def search(query: str) -> list[dict[str, str]]:
            """Search the corpus. Each hit has a title and a text."""
            return await asyncio.to_thread(lambda: _index(self.corpus).search(query))

        takes_it = "search" in agent.signature.parameters
        return instructed(
            agent.bind(search=search) if takes_it else agent.options(tools=[search]), self.instruction
        )

    async def score(self, result: Any, scratch: Scope) -> Score:
        listed = result if isinstance(result, list) else str(result).splitlines()
        found = [_plain(title) for title in list(dict.fromkeys(map(str, listed)))[:MOST_TITLES]]
        missed = [title for title in self.titles if _plain(title) not in found]
        parts = {"recall": 1 - len(missed) / len(self.titles)}
        return Score(float(not missed), parts, "\n".join(f"Not found: {title}" for title in missed))


class HoVerSuite(DataSuite):
    """`corpus` is a file whose rows have a `title` and a `text`."""

    name = "hover"
    _question = Claim
    _required = ("claim", "supporting_facts")
    _structured = _required[1:]

    def __init__(self, file: PathLike, corpus: PathLike, *, columns: Mapping[str, str] | None = None) -> None:
        super().__init__(file, columns=columns)
        self._corpus = os.path.abspath(os.fsdecode(corpus))

    def _fields(self, row: Record) -> dict[str, Any]:
        titles = tuple(dict.fromkeys(str(title) for title, _ in row["supporting_facts"]))
        if not titles:
            raise ValueError("it has no supporting facts")
        return {"corpus": self._corpus, "titles": titles}

    def examples(self) -> list[Example]:
        found = super().examples()
        _index(self._corpus)
        return found
