"""Gemini's generateContent. Its model, and whether it streams, are in the URL's path."""

from __future__ import annotations

import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from shepherd.models.dialects.base import FIELD, PATH, Dialect, as_arguments, text_of
from shepherd.models.dialects.images import images_in
from shepherd.models.dialects.tools import OfferedTool
from shepherd.models.protocol import Reply
from shepherd.models.providers import Profile
from shepherd.models.streams import StreamCut
from shepherd.models.wire import Json, parsed, usage_of
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall

_ROUTE = re.compile(r"(/v1beta|/v1alpha)?/models/([\w.-]+):(streamG|g)enerateContent")
_SNAKE_CASE = {
    name: re.sub("[A-Z]", r"_\g<0>", name).lower()
    for name in ("functionCall", "functionResponse", "functionDeclarations", "inlineData", "mimeType")
}
_REFUSALS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY")
_MODES = {"AUTO": "auto", "ANY": "required", "NONE": "none"}


def _field(holder: Json, name: str) -> Any:
    """The API takes each field in either spelling."""
    return holder.get(name) or holder.get(_SNAKE_CASE[name])


def _listed(value: Any) -> list[Any]:
    """The API takes a single object for a list of one."""
    return [value] if isinstance(value, dict) else list(value or ())


def _all(parts: Any, name: str) -> list[Json]:
    return [found for part in _listed(parts) if (found := _field(part, name))]


def _candidate(response: Json) -> Json:
    """The first. A prompt that was blocked has none."""
    if (response.get("promptFeedback") or {}).get("blockReason"):
        return {"finishReason": "SAFETY"}
    first: Json = response["candidates"][0]
    return first


def _parts(candidate: Json) -> list[Json]:
    return _listed((candidate.get("content") or {}).get("parts"))


def _blocks(parts: Any) -> list[Json]:
    """The parts that are neither calls, results nor thoughts, with a `type` as in the other formats."""
    found = []
    for part in _listed(parts):
        if part.get("thought") or _field(part, "functionCall") or _field(part, "functionResponse"):
            continue
        if (blob := _field(part, "inlineData")) and _field(blob, "mimeType").startswith("image/"):
            url = f"data:{_field(blob, 'mimeType')};base64,{blob['data']}"
            found.append({"type": "image_url", "image_url": {"url": url}})
        elif part.keys() - {"thoughtSignature"}:
            found.append({"type": next(iter(part)), **part})
    return found


def _result(result: Json) -> Message:
    response = result.get("response") or {}
    match response:
        case {"output": str(text), **rest} | {"error": str(text), **rest} if not rest:
            pass
        case _:
            text = as_arguments(response)
    blocks, id = _blocks(result.get("parts")), result.get("id") or ""
    return Message("tool", text_of([text, *blocks]), (), id, "error" in response, images=images_in(blocks))


def _json_schema(schema: Any) -> Any:
    """This API also writes types in capitals."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _json_schema(value)
        for key, value in schema.items()
    }


def _name_calls(response: Json) -> bool:
    """Give an id to each call without one, or the agent would make up its own, another on each run."""
    candidates = response.get("candidates") or ()
    unnamed = [
        call for each in candidates for call in _all(_parts(each), "functionCall") if not call.get("id")
    ]
    for call in unnamed:
        call["id"] = f"call_{secrets.token_hex(8)}"
    return bool(unnamed)


class Gemini(Dialect):
    name = "gemini"
    path = "/v1beta/models/NAME:generateContent"
    conversation = "contents"
    prefix = ("tools", "system")
    groups = ("generationConfig", "toolConfig")
    settings: ClassVar[dict[str, str]] = {
        "temperature": "generationConfig.temperature",
        "seed": "generationConfig.seed",
        "max_output_tokens": "generationConfig.maxOutputTokens",
    }
    effort_field = "generationConfig.thinkingConfig.thinkingLevel"

    def effort_fields(self, effort: str | None, profile: Profile) -> Json:
        """The API refuses a level beside a budget."""
        if effort is None:
            return {}
        return {"generationConfig": {"thinkingConfig": {"thinkingLevel": effort, "thinkingBudget": None}}}

    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        response: Json = {}
        candidates: dict[int, Json] = {}
        async for event in events:
            response |= event
            for piece in event.get("candidates") or ():
                parts = _parts(candidates.get(index := piece.get("index", 0), {}))
                for part in _parts(piece):
                    if "text" in part and not part.get("thought"):
                        on_text(part["text"])
                    if parts and parts[-1].keys() == part.keys() == {"text"}:
                        parts[-1] = {"text": parts[-1]["text"] + part["text"]}
                    else:
                        parts.append(part)
                content = {"role": "model", "parts": parts}
                candidates[index] = {**candidates.get(index, {}), **piece, "content": content}
        response["candidates"] = list(candidates.values())
        if not (candidates or "promptFeedback" in response) or not _candidate(response).get("finishReason"):
            raise StreamCut("no finishReason")
        return response

    def route(self, path: str) -> Json | None:
        if not (found := _ROUTE.fullmatch(path)):
            return None
        return {PATH: f"{found[1] or '/v1'}/models", "model": found[2], "stream": found[3] == "streamG"}

    def target(self, parameters: Json) -> str:
        method = "streamGenerateContent" if parameters["stream"] else "generateContent"
        return f"{parameters[PATH]}/{parameters['model']}:{method}"

    def split(self, body: Json) -> tuple[list[Json], Json]:
        body = {**body, "contents": _listed(body["contents"])}
        system = body.pop("systemInstruction", None) or body.pop("system_instruction", None) or {}
        return super().split({**body, "system": system["parts"]} if system else body)

    def join(self, items: Sequence[Json], parameters: Json) -> Json:
        body = super().join(items, parameters)
        if system := body.pop("system", None):
            body["systemInstruction"] = {"parts": [{"text": system}] if isinstance(system, str) else system}
        return {name: value for name, value in body.items() if name not in ("model", "stream")}

    def offered(self, items: Iterable[Json]) -> Iterator[OfferedTool]:
        for tool in (
            tool for item in items if item.get(FIELD) == "tools" for tool in _listed(item["content"])
        ):
            for each in _listed(_field(tool, "functionDeclarations")):
                schema = each.get("parametersJsonSchema") or _json_schema(each.get("parameters"))
                yield OfferedTool("function", {**each, "parameters": schema})
            own = tool.keys() - {"functionDeclarations", "function_declarations"}
            yield from (OfferedTool(kind, {}) for kind in sorted(own))

    def messages(self, items: Iterable[Json]) -> list[Message]:
        """Ids are optional here, and a result without one answers the next call in order."""
        found = super().messages(items)
        ids: Iterator[str] = iter(())
        for number, message in enumerate(found):
            if message.role == "assistant":
                ids = (call.id for call in message.tool_calls)
            elif message.role == "tool":
                in_order = next(ids, "")
                found[number] = replace(message, tool_call_id=message.tool_call_id or in_order)
        return found

    def blocks(self, item: Json) -> Iterator[Json]:
        for holder in (item, *_all(item.get("parts"), "functionResponse")):
            yield from _blocks(holder.get("parts"))

    def read_item(self, item: Json) -> list[Message]:
        parts = item.get("parts")
        if item.get("role") == "model":
            calls = (
                ToolCall(call["name"], as_arguments(call.get("args")), call.get("id") or "")
                for call in _all(parts, "functionCall")
            )
            return [Message("assistant", "".join(map(text_of, _blocks(parts))), tuple(calls))]
        results = list(map(_result, _all(parts, "functionResponse")))
        rest = _blocks(parts)
        return [*results, Message("user", text_of(rest), images=images_in(rest))] if rest else results

    def items(self, messages: Sequence[Message], earlier: Sequence[Json] = ()) -> list[Json]:
        names = {
            call.id: call.name for each in (*self.messages(earlier), *messages) for call in each.tool_calls
        }
        contents: list[Json] = []
        for before, message in zip([None, *messages], messages, strict=False):
            parts: list[Json] = (
                [{"text": message.content}] if message.content or not message.tool_calls else []
            )
            for call in message.tool_calls:
                parts.append(
                    {"functionCall": {"id": call.id, "name": call.name, "args": parsed(call.arguments)}}
                )
            if message.role == "tool":
                id, response = (
                    message.tool_call_id,
                    {"error" if message.is_error else "output": message.content},
                )
                parts = [{"functionResponse": {"id": id, "name": names.get(id, ""), "response": response}}]
            parts += [
                {"inlineData": {"mimeType": each.media_type, "data": each.base64}} for each in message.images
            ]
            if before and before.role == message.role == "tool":
                contents[-1]["parts"] += parts
            else:
                contents.append({"role": "model" if message.role == "assistant" else "user", "parts": parts})
        return contents

    def said(self, response: Json) -> list[Json]:
        return [{"role": "model", "parts": _parts(_candidate(response)) or [{"text": ""}]}]

    def hides_calls(self, response: Json) -> bool:
        return any(_all(_parts(each), "functionCall") for each in response.get("candidates", [])[1:])

    def reply(self, response: Json) -> Reply:
        counts = response.get("usageMetadata") or {}
        read = counts.get("promptTokenCount", 0) + counts.get("toolUsePromptTokenCount", 0)
        written = counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0)
        stops = {"MAX_TOKENS": "length", **dict.fromkeys(_REFUSALS, "refusal")}
        stop = stops.get(_candidate(response).get("finishReason", ""), "")
        return Reply(
            self.message(response), usage_of(read, written, counts.get("cachedContentTokenCount"), 0), stop
        )

    def response(self, reply: Reply, id: str, items: Sequence[Json], parameters: Json) -> Json:
        reason = {"length": "MAX_TOKENS", "refusal": "SAFETY"}.get(reply.stop, "STOP")
        return {
            "candidates": [{"index": 0, "content": self.items([reply.message])[0], "finishReason": reason}],
            "usageMetadata": {
                "promptTokenCount": reply.usage.input_tokens,
                "candidatesTokenCount": reply.usage.output_tokens,
                "totalTokenCount": reply.usage.total_tokens,
            },
            "modelVersion": parameters["model"],
            "responseId": id,
        }

    def set_arguments(self, response: Json, number: int, arguments: Json) -> None:
        _all(_parts(_candidate(response)), "functionCall")[number]["args"] = arguments

    def read_setting(self, name: str, value: Any) -> Json | None:
        match name.rpartition(".")[2], value:
            case "stopSequences", list():
                return {"stop": value}
            case "responseMimeType", "application/json":
                return {"json": True}
            case "responseJsonSchema" | "responseSchema", dict():
                return {"schema": _json_schema(value)}
            case "functionCallingConfig", {"mode": "ANY", "allowedFunctionNames": [str(tool)]}:
                return {"tool": tool}
            case "functionCallingConfig", {"mode": str(mode), **rest} if mode in _MODES and not rest:
                return {"tool_choice": _MODES[mode]}
            case ("responseMimeType", "text/plain") | ("candidateCount", 1):
                return {}
        return None

    def mender(self) -> Callable[[Json], bool]:
        return _name_calls

    def events(self, response: Json, parameters: Json) -> Iterator[Json]:
        """Each part has an event of its own, since Gemini CLI shows nothing else of one that holds a thought."""
        if not response.get("candidates") or not (parts := _parts(first := response["candidates"][0])):
            yield response
            return
        for part in parts[:-1]:
            yield {"candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}}]}
        last = {**first, "content": {"role": "model", "parts": parts[-1:]}}
        yield {**response, "candidates": [last, *response["candidates"][1:]]}

    def is_ending(self, event: Json) -> bool:
        return any(each.get("finishReason") for each in event.get("candidates") or ())

    def ping(self, headers: Mapping[str, str]) -> bytes:
        """Google's clients pass over blank lines, and cannot read comments."""
        return b"\n"

    def stream_error(self, status: int, error: Json) -> bytes:
        """It is bare JSON, and no event."""
        code = error["code"] if isinstance(error.get("code"), int) else status
        return codec.encode({"error": {"status": "UNKNOWN", **error, "code": code}}) + b"\n"
