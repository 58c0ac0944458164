"""What the clients and the gateway need to know of a wire format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from shepherd.models.dialects.tools import OfferedTool, read_tools
from shepherd.models.protocol import Reply, Request
from shepherd.models.providers import PROVIDERS, Profile
from shepherd.models.streams import framed
from shepherd.models.wire import Json, merged, nested
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolSpec
from shepherd.trace.storage.objects import digest

FIELD = "$field"
"""Marks an item that stands for a field of the request, such as its tools, which belongs to the prefix too."""
PATH = "$path"
"""The parameter that keeps a request's path, where an API has several. It is never sent."""


class Dialect(ABC):
    """One API's wire format. It splits a request into items, whose list grows from call to call, and parameters."""

    name: ClassVar[str]
    """The provider whose own format it is."""
    path: ClassVar[str]
    """The endpoint's path, relative to the provider's base URL."""
    conversation: ClassVar[str]
    """The field that holds the messages."""
    prefix: ClassVar[tuple[str, ...]]
    """The other fields that become items."""
    settings: ClassVar[dict[str, str]]
    """The parameter for each of a task's sampling options that the API has, as `flattened` names it."""
    effort_field: ClassVar[str]
    """The dotted path of the reasoning effort."""
    groups: ClassVar[tuple[str, ...]] = ()
    """The parameters that only hold others."""
    lacks: ClassVar[tuple[str, ...]] = ()
    """The sampling options that the API's current version refuses."""
    needs_conversation: ClassVar[bool] = True

    @property
    def api(self) -> Profile:
        """Where a wrapped agent's calls in this format go."""
        return PROVIDERS[self.name]

    def refuses(self, option: str, headers: Mapping[str, str]) -> bool:
        """Whether the version of the API that a request with these headers asks for refuses this sampling option."""
        return option in self.lacks

    def effort_fields(self, effort: str | None, profile: Profile) -> Json:
        """A merge patch that sets the reasoning effort."""
        if effort is None:
            return {}
        if effort == "none" and profile.thinking_off:
            return profile.thinking_off
        return merged(profile.thinking_on, nested(profile.effort_field or self.effort_field, effort))

    def route(self, path: str) -> Json | None:
        """If a request to this path, which has no /v1, is in this format: the parameters that the path gives."""
        return {} if path == self.path.removeprefix("/v1") else None

    def target(self, parameters: Json) -> str:
        """The path to send a request to."""
        return str(parameters.get(PATH, self.path))

    def split(self, body: Json) -> tuple[list[Json], Json]:
        """Gives at least one item."""
        said = body.get(self.conversation) or []
        items = [{"role": "user", "content": said}] if isinstance(said, str) else list(said)
        if (self.needs_conversation and not items) or not all(isinstance(item, dict) for item in items):
            raise ValueError(f"{self.conversation} has to be a list of objects")
        fields = [{FIELD: name, "content": body[name]} for name in self.prefix if body.get(name)]
        taken = {field[FIELD] for field in fields} | ({self.conversation} if items else set())
        parameters = {name: value for name, value in body.items() if name not in taken}
        return fields + (items or [{FIELD: self.conversation, "content": None}]), parameters

    def join(self, items: Sequence[Json], parameters: Json) -> Json:
        fields = {item[FIELD]: item["content"] for item in items if FIELD in item}
        fields[self.conversation] = [item for item in items if FIELD not in item]
        kept = {name: value for name, value in parameters.items() if name != PATH}
        return kept | {name: value for name, value in fields.items() if value}

    def for_provider(self, items: list[Json]) -> list[Json]:
        """The items, with any that the gateway made and only it can read put in the provider's terms."""
        return items

    def flattened(self, parameters: Json) -> Json:
        """The parameters, with those inside a group named as GROUP.NAME."""
        found: Json = {}
        for name, value in parameters.items():
            if name in self.groups and isinstance(value, dict):
                found |= {f"{name}.{key}": each for key, each in value.items()}
            else:
                found[name] = value
        return found

    def blocks(self, item: Json) -> Iterator[Json]:
        """The item, and the blocks within it at any depth."""
        yield item
        for key in ("content", "output"):
            for block in item[key] if isinstance(item.get(key), list) else ():
                if isinstance(block, dict):
                    yield from self.blocks(block)

    def messages(self, items: Iterable[Json]) -> list[Message]:
        """The items in the form that belongs to no provider. The pieces of one reply are joined."""
        found: list[Message] = []
        for item in items:
            if item.get(FIELD) in ("system", "instructions"):
                found.append(Message("system", text_of(item["content"])))
            for message in () if FIELD in item else self.read_item(item):
                if found and message.role == found[-1].role == "assistant":
                    text, calls = (
                        found[-1].content + message.content,
                        found[-1].tool_calls + message.tool_calls,
                    )
                    found[-1] = replace(message, content=text, tool_calls=calls)
                else:
                    found.append(message)
        return found

    def offered(self, items: Iterable[Json]) -> Iterator[OfferedTool]:
        return read_tools(tool for item in items if item.get(FIELD) == "tools" for tool in item["content"])

    def tools(self, items: Sequence[Json]) -> tuple[ToolSpec, ...]:
        """The tools that the reply may call. Of two with one name, the later counts."""
        return tuple({tool.name: tool.spec for tool in self.offered(items)}.values())

    def message(self, response: Json) -> Message:
        """The reply as one message, though results of the provider's own tools may lie between its pieces."""
        pieces = [each for each in self.messages(self.said(response)) if each.role == "assistant"]
        calls = tuple(call for each in pieces for call in each.tool_calls)
        return Message("assistant", "".join(each.content for each in pieces), calls)

    def hides_calls(self, response: Json) -> bool:
        """Whether the response has a tool call that `message` leaves out, as in a second candidate."""
        return False

    def mender(self) -> Callable[[Json], bool]:
        """A function for one response, which gives each tool call exactly one id.

        It takes each event in turn, or the whole response, and returns whether it changed that.
        """
        return lambda event: False

    @abstractmethod
    def read_setting(self, name: str, value: Any) -> Json | None:
        """A flattened parameter in terms that belong to no provider, or None if there are none for it.

        The terms are `stop` (a list of texts), `tool_choice` ("auto", "none" or "required"), `tool` (the one to
        call), `one_call` (no parallel calls), `json` (any object) and `schema` (that of the reply).
        """

    def write_settings(self, wanted: Json) -> Json:
        """The request's fields for such settings. Those that the API has are taken out of `wanted`."""
        return {}

    @abstractmethod
    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        """The response as it would have come in one piece. Raises StreamCut."""

    def metered(self, parameters: Json) -> Json:
        """The parameters of a request whose response says what it cost."""
        return parameters

    @abstractmethod
    def read_item(self, item: Json) -> list[Message]: ...

    @abstractmethod
    def items(self, messages: Sequence[Message], earlier: Sequence[Json] = ()) -> list[Json]:
        """The messages as items. `earlier` holds the calls that they answer."""

    @abstractmethod
    def said(self, response: Json) -> list[Json]:
        """A response's reply, as the next request would hold it."""

    @abstractmethod
    def reply(self, response: Json) -> Reply: ...

    @abstractmethod
    def response(self, reply: Reply, id: str, items: Sequence[Json], parameters: Json) -> Json:
        """A reply from elsewhere, as this API would have given it to the request of these items and parameters."""

    @abstractmethod
    def set_arguments(self, response: Json, number: int, arguments: Json) -> None:
        """Replace the arguments of the reply's Nth tool call."""

    @abstractmethod
    def events(self, response: Json, parameters: Json) -> Iterator[Json]:
        """The response as a stream."""

    @abstractmethod
    def is_ending(self, event: Json) -> bool:
        """Whether a client may take the reply as complete from this event on."""

    def stream(self, response: Json, parameters: Json) -> bytes:
        return b"".join(map(framed, self.events(response, parameters)))

    def ping(self, headers: Mapping[str, str]) -> bytes:
        """What keeps the client that sent these headers waiting, before any of a stream's own events."""
        return b": ping\n\n"

    @abstractmethod
    def stream_error(self, status: int, error: Json) -> bytes:
        """The end of a stream that fails. `error` has a `message`, and may have a `type` and a `code`."""


class ClientDialect(Dialect):
    """A wire format in which Shepherd makes calls of its own, too."""

    @abstractmethod
    def body(self, request: Request, profile: Profile) -> Json:
        """The request in this format. Fields that are None are left out."""

    @abstractmethod
    def send(self, client: Any, model: str, body: Json) -> Any:
        """The SDK's context manager for a streaming response.

        The body goes as `extra_body`, which the SDKs pass on untouched whatever fields their release knows.
        """

    @abstractmethod
    def read(self, response: Json, request: Request) -> Reply:
        """Like `reply`, but mended so that it can be sent back, and with the provider's own blocks in `raw`."""


def text_of(content: Any) -> str:
    """A message's content as text. A part that is not text, such as an image, is named by its type and a digest."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if not isinstance(content, dict):
        return "" if content is None else str(content)
    for key in ("text", "refusal"):
        if isinstance(content.get(key), str):
            return str(content[key])
    if "stdout" in content:
        return f"{content['stdout']}{content.get('stderr') or ''}"
    return f"[{content.get('type')} {digest(codec.encode(unmarked(content))).hex()[:16]}]"


def as_arguments(value: object) -> str:
    return value if isinstance(value, str) else codec.encode(value or {}).decode()


_MARKERS = ("cache_control", "prompt_cache_breakpoint")


def unmarked(part: Any) -> Any:
    """An item or a block without its cache markers, which move from one request to the next."""
    if not isinstance(part, dict):
        return part
    kept = {key: value for key, value in part.items() if key not in _MARKERS}
    for key in ("content", "output"):
        if isinstance(kept.get(key), list):
            kept[key] = [unmarked(block) for block in kept[key]]
    return kept


def fingerprint(item: Json) -> bytes:
    """A digest that is equal for two items which a model would read alike.

    It ignores cache markers, and whether a text was turned into a block in order to carry one.
    """
    data = codec.encode(item)
    if not isinstance(item.get("content"), list) and b"cache_" not in data:
        return digest(data)
    item = unmarked(item)
    match item.get("content"):
        case [{"type": "text" | "input_text", "text": str(text), **rest}] if not rest:
            item["content"] = text
    return digest(codec.encode(item))


def marked_like(item: Json, other: Json) -> Json:
    """The item, with a cache marker at its end only if the other has one."""
    item = unmarked(item)
    blocks = other["content"] if isinstance(other.get("content"), list) else []
    for block in blocks:
        if isinstance(block, dict) and (marker := {key: block[key] for key in _MARKERS if key in block}):
            own = item.get("content") or []
            own = [{"type": blocks[-1].get("type"), "text": own}] if isinstance(own, str) else own
            item["content"] = [*own[:-1], *({**last, **marker} for last in own[-1:])]
    return {**item, **{key: other[key] for key in _MARKERS if key in other}}
