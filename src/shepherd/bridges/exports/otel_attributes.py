"""An effect's name and attributes, by OpenTelemetry's conventions for generative AI."""

from __future__ import annotations

from typing import Any

import msgspec

from shepherd.models.wire import Json, parsed
from shepherd.presentation.summary import summary
from shepherd.presentation.text import shortened
from shepherd.trace import codec, events
from shepherd.trace.commits import Commit
from shepherd.trace.messages import ImageContent, Message

CONTENT = (
    "gen_ai.input.messages",
    "gen_ai.output.messages",
    "gen_ai.tool.call.arguments",
    "gen_ai.tool.call.result",
    "shepherd.call",
)
"""The attributes that hold what was said or printed."""
_TEXT_CHARACTERS, _IMAGE_BYTES = 30_000, 150_000


def described(intent: Any, end: Commit | None) -> tuple[str, Json]:
    outcome: Any = end and end.event
    if isinstance(intent, events.ModelIntent):
        operation = "chat"
        name, attributes = _chat(intent, end)
    elif isinstance(intent, events.TaskStart | events.WrapIntent):
        operation, name = "invoke_agent", getattr(intent, "name", "command")
        attributes = {
            "gen_ai.agent.name": name,
            "shepherd.call": shortened(summary(intent), _TEXT_CHARACTERS),
        }
    else:
        operation, name = "execute_tool", getattr(intent, "name", intent.kind.partition(".")[0])
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.arguments": _json(getattr(intent, "args", None) or intent),
            "gen_ai.tool.call.result": outcome and _json(getattr(outcome, "result", outcome)),
        }
    return f"{operation} {name}", {"gen_ai.operation.name": operation, **attributes}


def _chat(intent: events.ModelIntent, end: Commit | None) -> tuple[str, Json]:
    """A model call's name and attributes. It lists only its new messages, so the export grows with the run."""
    provider, _, model = str((end and end.info.get("model")) or intent.model).partition(":")
    model = model or provider
    found = {
        "gen_ai.provider.name": provider.removesuffix("-responses"),
        "gen_ai.request.model": model,
        "gen_ai.request.temperature": intent.settings.get("temperature"),
        "gen_ai.request.seed": intent.settings.get("seed"),
        "gen_ai.request.max_tokens": intent.settings.get("max_output_tokens"),
        "gen_ai.input.messages": _json([_message(each) for each in intent.messages]),
    }
    if end and isinstance(outcome := end.event, events.ModelOutcome) and outcome.error is None:
        ordinary = "tool_call" if outcome.message.tool_calls else "stop"
        reason = {"refusal": "content_filter", "": ordinary}.get(outcome.stop, outcome.stop)
        found |= {
            "gen_ai.response.id": end.info.get("response_id"),
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.output.messages": _json([{**_message(outcome.message), "finish_reason": reason}]),
            "gen_ai.usage.input_tokens": end.usage.input_tokens,
            "gen_ai.usage.output_tokens": end.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": end.usage.cached_tokens,
            "gen_ai.usage.cache_write.input_tokens": end.usage.cache_write_tokens,
        }
    return model, found


def _image(image: ImageContent) -> Json:
    if image.size > _IMAGE_BYTES:
        return {"type": "text", "content": f"[An image of {image.size:,} bytes is left out.]"}
    return {"type": "blob", "modality": "image", "mime_type": image.media_type, "content": image.base64}


def _message(message: Message) -> Json:
    images = [_image(each) for each in message.images]
    if message.role == "tool":
        return {
            "role": "tool",
            "parts": [
                {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content},
                *images,
            ],
        }
    text = [{"type": "text", "content": message.content}] if message.content else []
    calls = [
        {"type": "tool_call", "id": each.id, "name": each.name, "arguments": parsed(each.arguments)}
        for each in message.tool_calls
    ]
    return {"role": message.role, "parts": [*text, *images, *calls]}


def _json(value: object) -> str:
    return codec.encode(_cut(msgspec.to_builtins(value))).decode()


def _cut(value: object) -> object:
    """Each text is shortened by itself, so that the whole stays JSON."""
    if isinstance(value, dict):
        return value if value.get("type") == "blob" else {key: _cut(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_cut(each) for each in value]
    return shortened(value, _TEXT_CHARACTERS) if isinstance(value, str) else value
