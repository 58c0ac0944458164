"""Carrying a wrapped agent's request over to another provider's model.

The trace's messages and tools belong to no provider already. This adds what they leave out, links to images and the
request's settings, and names whatever cannot be carried.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shepherd.models.dialects.base import PATH, Dialect, text_of
from shepherd.models.dialects.images import images_in, linked_image
from shepherd.models.hosted import Hosted
from shepherd.models.protocol import Model, Reply, Request
from shepherd.models.wire import Json
from shepherd.runtime.wrapped.gateway import Call
from shepherd.trace.messages import Message

_LABEL = re.compile(r"\[(\w+) [0-9a-f]{16}\]")
"""How `text_of` names a block that is not text."""
_BOOKKEEPING = frozenset(
    {PATH, "model", "stream", "stream_options", "store", "include", "user", "safety_identifier"}
    | {"metadata", "client_metadata", "cache_control", "prompt_cache_options", "prompt_cache_retention"}
)
"""Parameters that do not bear on what the model says."""
_TOOL_SETTINGS = ("tool_choice", "tool", "one_call")


@dataclass(frozen=True)
class Translation:
    """A model that answers `call` through `model`. `on_dropped` hears of each part that the model will not get."""

    call: Call
    on_dropped: Callable[[list[str]], None]
    is_continued: bool
    """Whether the trace has the conversation that the call goes on from."""
    model: Model

    async def complete(self, request: Request) -> Reply:
        target = (
            self.model.dialect(request) if isinstance(self.model, Hosted) and self.model.has_dialect else None
        )
        dropped: list[str] = []
        request = self._with_tools(request, dropped)
        request = replace(request, messages=self._with_images(request.messages, target, dropped))
        request, wanted = self._with_settings(request, target, dropped)
        self.on_dropped(dropped)
        if isinstance(self.model, Hosted):
            return await self.model.complete(request, lambda dialect: dialect.write_settings(dict(wanted)))
        return await self.model.complete(request)

    def _with_tools(self, request: Request, dropped: list[str]) -> Request:
        """Adds the tools that came after the conversation's opening, and takes out the provider's own."""
        dialect, items = self.call.dialect, self.call.items
        opening = next((n for n, item in enumerate(items) if item.get("role") == "user"), len(items))
        tools = {tool.name: tool for tool in request.tools}
        tools |= {tool.name: tool.spec for tool in dialect.offered(items[opening:])}
        for tool in dialect.offered(items):
            if tool.schema is None and tool.name in tools:
                del tools[tool.name]
                dropped.append(f"the tool {tool.name}")
        return replace(request, tools=tuple(tools.values()))

    def _with_images(
        self, messages: Sequence[Message], target: Dialect | None, dropped: list[str]
    ) -> tuple[Message, ...]:
        """Each linked image follows the message that names it, or the last of the tool results there."""
        labels = [list(_LABEL.finditer(each.content)) for each in messages]
        kinds = {label[1] for found in labels for label in found}
        blocks = {
            text_of(block): block
            for item in (self.call.items if kinds else ())
            for block in self.call.dialect.blocks(item)
            if block.get("type") in kinds
        }
        carried: list[Message] = []
        images: list[Message] = []
        for message, found in zip(messages, labels, strict=True):
            if message.role != "tool":
                carried, images = carried + images, []
            carried.append(message)
            for label in (label for label in found if label[0] in blocks):
                block, is_input = blocks[label[0]], message.role in ("user", "tool")
                if target and is_input and (linked := linked_image(label[0], block)):
                    images.append(linked)
                elif not (is_input and images_in([block])):
                    dropped.append(f"content of the type {label[1]}")
        return (*carried, *images)

    def _with_settings(
        self, request: Request, target: Dialect | None, dropped: list[str]
    ) -> tuple[Request, Json]:
        """Also gives the settings to add to the target's request, as `Dialect.write_settings` takes them."""
        dialect = self.call.dialect
        sampling = {key: name for name, key in dialect.settings.items()} | {"max_tokens": "max_output_tokens"}
        wanted: Json = {}
        sources: dict[str, str] = {}
        for key, value in dialect.flattened(self.call.parameters).items():
            if key in _BOOKKEEPING or value in (None, "", [], {}):
                continue
            if key in sampling:
                if target and sampling[key] in target.lacks and getattr(request, sampling[key]) == value:
                    request = replace(request, **{sampling[key]: None})  # type: ignore[arg-type]
                    dropped.append(key)
            elif (setting := dialect.read_setting(key, value)) is not None:
                wanted |= setting
                sources |= dict.fromkeys(setting, key)
            elif not (key == "previous_response_id" and self.is_continued):
                dropped.append(key)
        if not dialect.tools(self.call.items):  # As in a compaction, which follows calls that offered some.
            wanted["tool_choice"] = "none"
        wanted = _in_effect(wanted, request)
        unwritten = dict(wanted)
        if target:
            target.write_settings(unwritten)
        dropped += [sources[name] for name in unwritten if name in sources]
        return request, wanted


def _in_effect(wanted: Json, request: Request) -> Json:
    """The settings, less those that change nothing. Providers refuse some of those."""
    idle = set() if request.tools else set(_TOOL_SETTINGS)
    if wanted.get("tool_choice") == "auto":
        idle.add("tool_choice")
    if wanted.get("tool_choice") == "none":
        idle.add("one_call")
    if "schema" in wanted:
        idle.add("json")
    return {name: value for name, value in wanted.items() if name not in idle}
