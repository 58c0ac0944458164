"""One commit, or two, in full. Whatever can be large is cut, and the rest is sent when it is asked for."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from shepherd.errors import InvalidValue
from shepherd.presentation.overview import last_task, usage_data
from shepherd.presentation.summary import summary
from shepherd.presentation.text import shortened
from shepherd.sandbox.process_fates import process_fates
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.layout import project_of
from shepherd.trace.merging.diff import Change, Diff, describe
from shepherd.trace.messages import ImageContent, Message, media_type_of
from shepherd.trace.position import Position
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Store
from shepherd.viewer.outline import Json, row_of

PAGE = 50_000
"""The most characters of one text, or bytes of one file, in a reply."""
_FILES, _PATCHES, _ENTRIES, _MESSAGES = 500, 300_000, 2000, 200
_IMAGE_BYTES = 32 << 20


def clipped(text: str, limit: int = PAGE) -> str:
    return shortened(text, limit)


def _page_with(text: str, find: str) -> int:
    """Where the page begins that shows the first match. That is 0 if the first page does, or there is none."""
    match = re.search(re.escape(find), text, re.IGNORECASE) if find else None
    return match.start() - PAGE // 10 if match and match.end() > PAGE // 2 and len(text) > PAGE else 0


def _around(text: str, find: str) -> str:
    start = _page_with(text, find)
    return f"[... {start} characters cut ...]\n{clipped(text[start:])}" if start else clipped(text)


def message_data(message: Message, find: str = "") -> Json:
    calls = [{"name": call.name, "arguments": _around(call.arguments, find)} for call in message.tool_calls]
    return {
        "role": message.role,
        "content": _around(message.content, find),
        "calls": calls,
        "wrong": message.is_error,
        "images": [{"ref": image.blob, "size": image.size} for image in message.images],
    }


def diff_data(diff: Diff, patch_of: Callable[[Change], str] | None = None) -> Json:
    """A diff for the page. Once the patches have used up their room, further files are only named."""
    room, files = _PATCHES, []
    for change in diff.own[:_FILES]:
        text = clipped((patch_of or diff.patch_of)(change)) if room > 0 else None
        if change.old is None and change.new and change.new.is_link:
            text = ""  # Its status says where it leads.
        room -= len(text or "")
        files.append({"path": change.path, "status": describe(change), "patch": text})
    return {"files": files, "more": len(diff.own) - len(files)}


def texts_of(event: events.Event) -> list[tuple[str, str]]:
    """The texts that an event is shown as, each under its heading."""
    return [(title, text) for title, text in _parts(event) if text]


def _parts(event: events.Event) -> Iterator[tuple[str, str]]:
    match event:
        case events.Outcome() if event.error:
            yield "Error", str(event.error)
        case events.ShellIntent() | events.WrapIntent():
            yield "Command", event.command
        case events.ShellOutcome() | events.WrapOutcome():
            yield from (("Output", event.stdout), ("Standard error", event.stderr))
            yield "Status", summary(event.replace(stdout="", stderr=""))
        case events.TaskStart() | events.ToolIntent():
            yield "Task" if isinstance(event, events.TaskStart) else "Tool", event.name
            yield from ((name, _shown(value)) for name, value in event.args.items())
        case events.TaskEnd() | events.ToolOutcome():
            yield "Result", _shown(event.result)
        case events.EditIntent():
            yield from (("File", event.path), ("Replace", event.old), ("With", event.new))
        case events.ModelIntent():
            yield "Model", event.model
            if plan := event.compaction:
                sizes = f"about {plan.tokens:,} tokens, in a context of {plan.window:,}"
                yield "Compaction", f"The conversation has {sizes}. It starts again from this call's summary."
        case events.ModelOutcome():
            yield "Stopped by", event.stop
        case _:
            yield event.kind.partition(".")[0].capitalize(), summary(event)


def _shown(value: object) -> str:
    return (
        value
        if isinstance(value, str)
        else msgspec.json.format(codec.encode(codec.encodable(value))).decode()
    )


class Details:
    def __init__(self, store: Store) -> None:
        self._store, self._graph = store, store.graph

    def _intent(self, commit: Commit) -> events.Event | None:
        """The intent that an outcome answers. It is nearly always close by, so the search starts small."""
        reach, at = 8, Position(commit.event.at)
        if (
            isinstance(commit.event, events.TaskEnd) and at.isdecimal()
        ):  # A run's start is far, but at a known step.
            start = self._graph.ancestor(commit.seq, at.step).event
            if start.at == at:
                return start
        while isinstance(commit.event, events.Outcome):
            log = self._graph.log(commit.seq, max(commit.index - reach, 0))
            if (asked := history.intents(log).get(commit.seq)) or reach >= commit.index:
                return asked.event if asked else None
            reach *= 16
        return None

    def _texts(self, commit: Commit, intent: events.Event | None) -> list[tuple[str, str]]:
        if isinstance(commit.event, events.EditOutcome) and not commit.event.error:
            return []  # Its diff says it all.
        if isinstance(intent, events.ModelIntent) and "model" in commit.info:
            intent = intent.replace(model=commit.info["model"])  # A resume may have chosen another.
        return [part for event in filter(None, (intent, commit.event)) for part in texts_of(event)]

    def commit(self, seq: int, intent: events.Event | None = None, find: str = "") -> Json:
        """With `find`, each long text comes at the page that holds it."""
        texts = []
        commit = self._graph.get(seq)
        event = commit.event
        parent = commit if commit.parent_seq is None else self._graph.get(commit.parent_seq)
        said = (
            [event.message]
            if isinstance(event, events.ModelOutcome) and event.message != Message("assistant")
            else []
        )
        labels = {
            name: value
            for name, value in commit.annotations.items()
            if not name.startswith(("run.", "candidate."))
        }
        for title, text in self._texts(commit, intent or self._intent(commit)):
            offset = _page_with(text, find)
            texts.append(
                {"title": title, "text": text[offset : offset + PAGE], "size": len(text), "offset": offset}
            )
        return {
            **row_of(commit),
            "time": commit.time,
            "seconds": commit.info.get("seconds"),
            "usage": usage_data(commit.usage) if "usage" in commit.info else None,
            "labels": {name: clipped(_shown(value), 4000) for name, value in labels.items()},
            "texts": texts,
            "processes": [each._asdict() for each in process_fates(self._store.location, commit)],
            "messages": [message_data(each, find) for each in getattr(event, "messages", said)[-_MESSAGES:]],
            "diff": diff_data(commit.diff(parent)),
            "project": project_of(self._graph.trees, commit.root).ref.hex(),
        }

    def text(self, seq: int, number: int, offset: int) -> Json:
        """A later page of one of a commit's texts."""
        commit = self._graph.get(seq)
        return {"text": self._texts(commit, self._intent(commit))[number][1][offset : offset + PAGE]}

    def status(self, seq: int) -> str:
        return last_task(self._store, seq)[1]

    def total(self, seq: int) -> Json:
        return usage_data(self._graph.usage(seq))

    def conversation(self, seq: int, skip: int = 0) -> Json:
        """A page of the conversation up to a commit, which ends `skip` messages before the last."""
        kinds = ("model.*", "intercept", "detach")
        log = sorted(
            (each for glob in kinds for each in self._graph.log(seq, kinds=glob)), key=lambda c: c.seq
        )
        messages = history.conversation(log)[0]
        end = max(len(messages) - skip, 0)
        start = max(end - _MESSAGES, 0)
        return {"messages": [message_data(each) for each in messages[start:end]], "earlier": start}

    def changes(self, seq: int, since: int) -> Json:
        """The diff from step `since` of a commit's log to the commit."""
        return diff_data(self._graph.get(seq).diff(self._graph.ancestor(seq, since)))

    def compare(self, seq: int, other: int) -> Json:
        """Compare two commits. In the reply, `shared` is the last step that both logs have, or -1."""
        ours, theirs = (self._graph.line(each, 0, 1 << 62) for each in (seq, other))
        pairs = enumerate(zip(ours, theirs, strict=False))
        shared = next((n for n, (one, two) in pairs if one[1] != two[1]), min(len(ours), len(theirs))) - 1
        spent = [usage_data(self._graph.usage(each, shared + 1)) for each in (seq, other)]
        return {
            "shared": shared,
            "usage": spent,
            "diff": diff_data(self._graph.get(other).diff(self._graph.get(seq))),
        }

    def directory(self, ref: str) -> Json:
        """List a directory. Here and in `file`, `ref` is the hash of the content, as a listing gives it."""
        entries = self._graph.trees.entries(self._graph.trees.root(bytes.fromhex(ref)))
        ordered = sorted(entries.items(), key=lambda pair: (not pair[1].is_dir, pair[0]))
        return {
            "entries": [entry_data(*each) for each in ordered[:_ENTRIES]],
            "more": max(len(ordered) - _ENTRIES, 0),
        }

    def file(self, ref: str, size: int, offset: int = 0) -> Json:
        data = self._graph.objects.part(bytes.fromhex(ref), size, offset, PAGE + 3) if size else b""
        if not offset and media_type_of(data) and size <= _IMAGE_BYTES:
            return {"image": True}
        if b"\0" in data:
            return {"binary": True}
        # The page ends between two characters, so it takes in any continuation bytes of UTF-8.
        end = next((n for n in range(PAGE, len(data)) if data[n] & 0xC0 != 0x80), len(data))
        return {"text": data[:end].decode(errors="backslashreplace"), "next": offset + end}

    def image(self, ref: str, size: int) -> Json:
        """An image as a data URL. Its type is read from its bytes, so it can be nothing but an image."""
        if size > _IMAGE_BYTES:
            raise InvalidValue(f"The image has over {_IMAGE_BYTES >> 20} MiB, and is not shown.")
        return {"url": ImageContent.of(self._graph.objects.get_file(bytes.fromhex(ref), size)).data_url}

    def candidates(self, seq: int) -> list[Json]:
        """The candidates of the optimiser's search whose labels are on this commit, each with its runs."""
        from shepherd.meta.optimizer.records import patch  # Only now, as the meta-agents are slow to import.

        labels = self._graph.annotations(seq)
        found = {
            each["number"]: each for name, each in labels.items() if name.startswith("candidate.") and each
        }
        if not found:
            raise InvalidValue(
                "This branch holds no search.", hint="Choose the one that `shepherd optimize` made."
            )
        runs = [each for name, each in labels.items() if name.startswith("run.") and each]
        return [
            {
                **{
                    key: each.get(key)
                    for key in ("number", "parent", "hypothesis", "status", "reason", "dev")
                },
                "patch": clipped(
                    patch(found.get(each.get("parent"), each)["source"], each["source"], "workflow")
                ),
                "runs": [
                    {key: run.get(key) for key in ("split", "example", "branch", "score")}
                    for run in runs
                    if run["candidate"] == number
                ][:_FILES],
            }
            for number, each in sorted(found.items())
        ]


def entry_data(name: bytes, entry: Entry) -> dict[str, Any]:
    kind = "dir" if entry.is_dir else "file" if entry.is_file else "link" if entry.is_link else "fifo"
    ref = os.fsdecode(entry.ref) if entry.is_link else entry.ref.hex()
    return {"name": os.fsdecode(name), "kind": kind, "size": entry.size, "ref": ref}
