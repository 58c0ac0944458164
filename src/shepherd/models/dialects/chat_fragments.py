"""Joining the fragments of a Chat Completions stream, where servers are loose about which call each belongs to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import msgspec

from shepherd.models.wire import Json

_APPENDED_FIELDS = frozenset(
    {
        "content",
        "refusal",
        "arguments",
        "input",
        "reasoning",
        "reasoning_content",
        "text",
        "summary",
        "signature",
    }
)


@dataclass
class _Call:
    number: int
    id: str = ""
    name: str = ""
    arguments: str = ""

    def is_followed_by(self, id: str, name: str) -> bool:
        """Whether a fragment with this call's index begins another call."""
        if not name or not self.name or (id and id == self.id):
            return False
        return name != self.name or _is_json(self.arguments)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except ValueError:
        return False
    return True


class CallFragments:
    """Some servers give all calls one index, or none, and others give each fragment of one call a new id."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int | None], _Call] = {}
        self._counts = Counter[int]()

    def mend(self, event: Json) -> bool:
        """Leave each call of the stream with its own index and one id. Returns whether the event changed."""
        changes = [
            self._mend(choice.get("index") or 0, fragment)
            for choice in event.get("choices") or ()
            for fragment in (choice.get("delta") or {}).get("tool_calls") or ()
        ]
        return any(changes)

    def _mend(self, choice: int, fragment: Json) -> bool:
        function = fragment.get("function") or fragment.get("custom") or {}
        index, id, name = fragment.get("index"), fragment.get("id") or "", function.get("name") or ""
        call = self._latest.get((choice, index))
        if call is None or call.is_followed_by(id, name):
            call = self._latest[choice, index] = _Call(self._counts[choice])
            self._counts[choice] += 1
        has_new_id = bool(id and call.id and id != call.id)
        if has_new_id:
            del fragment["id"]
            if call.name:
                function.pop("name", None)
        arguments = function.get("arguments") or ""
        call.id, call.name = call.id or id, call.name or name
        call.arguments += arguments if isinstance(arguments, str) else "{}"
        fragment["index"] = call.number
        return has_new_id or index != call.number


def _continues(item: Json, piece: Json) -> bool:
    """Some servers give every item the same index, so a new id or type starts a new item too."""
    return item.get("index") == piece["index"] and all(
        item[key] == piece[key] for key in ("id", "type") if item.get(key) and piece.get(key)
    )


def extend(whole: Json, delta: Json) -> None:
    """Add a streamed piece. Text grows, list items are matched by their `index`, other values are set."""
    for key, value in delta.items():
        if isinstance(value, str) and key in _APPENDED_FIELDS:
            whole[key] = whole.get(key, "") + value
        elif isinstance(value, dict):
            extend(whole.setdefault(key, {}), value)
        elif isinstance(value, list):
            items = whole.setdefault(key, [])
            for item in value:
                indexed = isinstance(item, dict) and "index" in item
                if indexed and (same := [each for each in items if _continues(each, item)]):
                    extend(same[-1], item)
                else:
                    items.append({k: v for k, v in item.items() if v is not None} if indexed else item)
        elif value not in (None, ""):
            whole[key] = value
