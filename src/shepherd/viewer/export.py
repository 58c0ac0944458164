"""A branch as one file: the page, with the answers to all that it will ask."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import permutations

from shepherd.errors import InvalidValue
from shepherd.sandbox.shell import secret_values
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.layout import project_of
from shepherd.trace.merging.byproducts import ByProducts, Path
from shepherd.trace.merging.diff import Change
from shepherd.trace.storage import reach
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Store
from shepherd.viewer.details import Details, diff_data, message_data
from shepherd.viewer.outline import STRETCH, Json, Outline
from shepherd.viewer.page import document
from shepherd.viewer.turns import Logs, Turns

_COMPARED = 8
"""Up to this many branches, each pair's diff is included."""
_SECRETS = {
    "a private key": r"-----BEGIN [A-Z ]*PRIVATE KEY-----",
    "an API key": r"\b(?:sk|pk|rk)[-_][A-Za-z0-9_-]{16,}|\b(?:AKIA|ASIA)[0-9A-Z]{16}\b|\bAIza[\w-]{35}",
    "an access token": r"\b(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_)[\w-]{16,}"
    r"|\beyJ[\w-]{10,}\.eyJ[\w-]{10,}\.",
    "a password in a URL": r"://[^\s/:@\"]{1,64}:[^\s/@\"]{4,128}@",
    "a password or a secret": r"(?i:passw(?:or)?d|secret|token|api[_-]?key)\w{0,20}[\\\"']{0,2} ?[=:] ?[\\\"']{0,2}"
    r"(?=[\w/+-]{0,80}\d)[\w/+-]{8,}",
}


class _Export:
    def __init__(self, store: Store, ref: str) -> None:
        self._store, self._graph = store, store.graph
        self._details, self._outline = Details(store), Outline(store)
        self._turns = Turns(store.graph, Logs(store.graph), self._outline)
        self.answers: Json = {}
        self._shared: dict[bytes, int] = {}
        """The place in the page's list of each value that many answers may hold, by its JSON."""
        self._patches: dict[tuple[object, ...], str] = {}
        self._head, self._name = store.commit(ref), ref
        self._commits: dict[int, Json] = {}

    def _lanes(self) -> list[Json]:
        """The ref, and the branches that it used, each as far as the ref saw it."""
        inside = {commit.seq for commit in reach.history(self._graph, [self._head])}
        lanes = {each["name"]: each for each in self._outline.lanes()}
        own = lanes.pop(self._name, None) or {"key": "", "start": 0, "first": 0, "from": None, "labels": {}}
        found = [
            {**own, "name": self._name, "head": self._head.seq, "steps": self._head.index, "live": False}
        ]
        if "candidate.0" in own["labels"]:
            self.answers[f"candidates {self._head.seq}"] = self._details.candidates(self._head.seq)
        for lane in lanes.values():
            if lane["from"] in {each["name"] for each in found} and lane["head"] in inside:
                found.append({**lane, "live": False})
        return found

    def _add(self, log: list[Commit]) -> None:
        """Add a log's commits. `talk` and `before` chain the model calls, so the page can rebuild a conversation."""
        asked = history.intents(log)
        talk = None  # The latest commit that added to the conversation.
        calls: dict[str, int] = {}  # By the position of a model call, its latest commit.
        for commit in log:
            event = commit.event
            for image in events.images_of(event):
                if (key := f"image {image.blob} {image.size}") not in self.answers:
                    with suppress(InvalidValue):  # The page says that it is not in the export.
                        self.answers[key] = self._details.image(image.blob, image.size)
            if isinstance(event, events.Intercepted) and event.rewritten:
                event = event.rewritten
            link: Json = {}
            if isinstance(event, events.ModelIntent):
                link = {"before": calls.get(event.after)}
                if event is not commit.event:
                    link["messages"] = [message_data(each) for each in event.messages]
            elif isinstance(event, events.ModelOutcome) and not event.error:
                link = {"before": calls.get(event.at)}
            if link:
                talk = calls[event.at] = commit.seq
            if isinstance(event, events.Detached):
                talk = None
            if commit.seq not in self._commits:
                data = self._details.commit(
                    commit.seq, asked[commit.seq].event if commit.seq in asked else None
                )
                self._commits[commit.seq] = {**data, **link, "talk": talk, "processes": []}
                project = project_of(self._graph.trees, commit.root)
                self._list(project, (), ByProducts.of(self._graph.trees, commit.root))

    def _list(self, directory: Entry, path: Path, by_products: ByProducts) -> None:
        """Add a directory's listings. The content of a file is exported only as far as a diff or output shows it."""
        key = f"directory {directory.ref.hex()}"
        if key not in self.answers:
            self.answers[key] = self._details.directory(directory.ref.hex())
            for name, entry in self._graph.trees.entries(directory).items():
                if entry.is_dir and not by_products.matches((*path, name), True):
                    self._list(entry, (*path, name), by_products)

    def _share(self, value: Json) -> int:
        return self._shared.setdefault(codec.encode(value), len(self._shared))

    def _add_changes(self, commit: Commit, since: Commit) -> None:
        """The net diff up to a step. Most of its files are as in the step before, and are shared with that."""
        key = "changes " + " ".join(self._commits[each.seq]["project"] for each in (commit, since))
        if key in self.answers:
            return
        diff = commit.diff(since)

        def patch_of(change: Change) -> str:
            sides = (change.path, *(side and side.identity() for side in (change.old, change.new)))
            if sides not in self._patches:
                self._patches[sides] = diff.patch_of(change)
            return self._patches[sides]

        found = diff_data(diff, patch_of)
        self.answers[key] = {**found, "files": [self._share(file) for file in found["files"]]}

    def _add_rows(self, head: int) -> None:
        self.answers[f"layout {head}"] = layout = self._turns.layout(head)
        for stretch in range(len(layout) // STRETCH + 1):
            self.answers[f"rows {head} {stretch}"] = self._turns.rows(head, stretch)
        for place, row in enumerate(layout):
            if "turn" in row:
                self.answers[f"row {head} {place}"] = self._share(self._turns.row(head, place))

    def data(self) -> Json:
        lanes = self._lanes()
        for lane in lanes:
            head = lane["head"]
            self._add(log := self._graph.log(head))
            self._add_rows(head)
            self.answers[f"status {head}"] = self._details.status(head)
            self.answers[f"marks {head}"] = self._outline.marks(head)
            for since in {0, lane["first"]}:
                for commit in log[since:]:
                    self._add_changes(commit, log[since])
        for one, two in permutations((lane["head"] for lane in lanes[:_COMPARED]), 2):
            self.answers[f"compare {one} {two}"] = self._details.compare(one, two)
        project = os.path.basename(self._graph.layout.project)
        self.answers["overview"] = {"project": project, "lanes": lanes, "running": [], "errors": {}}
        shared = [codec.decode(each) for each in self._shared]
        return {"commits": self._commits, "answers": self.answers, "shared": shared}


def _suspicions(data: Json) -> list[str]:
    """What looks like a secret, and where. The secret itself is not repeated."""
    own = map(re.escape, secret_values(os.environ))
    kinds = {**_SECRETS, "the value of one of your secret variables": "|".join(own)}
    places = [(f"at step {each['step']} ({each['id'][:10]})", each) for each in data["commits"].values()]
    answers = {key: value for key, value in data["answers"].items() if not key.startswith("image ")}
    texts = [
        (place, re.sub(r"\\[nt]", " ", codec.encode(value).decode()))
        for place, value in [*places, ("in a diff", [answers, data["shared"]])]
    ]
    found = []
    for kind, pattern in kinds.items():
        matcher = re.compile(pattern)
        if pattern and (where := next((place for place, text in texts if matcher.search(text)), None)):
            found.append(f"{kind} {where}")
    return found


def html(store: Store, ref: str) -> tuple[bytes, list[str]]:
    """The document, and whatever in it seems to be a secret."""
    data = _Export(store, ref).data()
    return document(data), _suspicions(data)
