"""OpenTelemetry spans by the GenAI conventions, as OTLP's JSON: the body of a POST to a collector's /v1/traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shepherd import __version__
from shepherd.models.wire import Json, parsed
from shepherd.presentation.overview import went_wrong
from shepherd.presentation.summary import summary
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.messages import Message
from shepherd.trace.storage.objects import digest

_INTERNAL, _CLIENT, _ERROR = 1, 3, 2


def traces(log: Sequence[Commit], name: str) -> Json:
    """One trace. Each effect is a span under its task's, and one without an outcome lasts until the head."""
    trace = digest(codec.encode((log[-1].id, log[-1].time))).hex()[:32]
    asked = history.intents(log)
    ended = {asked[commit.seq].commit.seq: commit for commit in log if commit.seq in asked}
    ids = {"": trace[:16]}
    spans = [_span(trace, ids[""], "", f"shepherd {name}", log[0], log[-1], {"shepherd.ref": name})]
    for commit in log:
        if not isinstance(commit.event, events.Intent):
            continue
        end = ended.get(commit.seq)
        parent = commit.event.at.rpartition(".")[0]
        while parent not in ids:  # A position may lie under an asyncio task, which has no span.
            parent = parent.rpartition(".")[0]
        ids[commit.event.at] = commit.id[:16]
        title, attributes = _described(asked[end.seq].event if end else commit.event, end)
        attributes |= {"shepherd.commit": commit.id, "shepherd.step": commit.index}
        span = _span(trace, commit.id[:16], ids[parent], title, commit, end or log[-1], attributes)
        spans.append(span)
        if end and went_wrong(end.event):
            span["status"] = {"code": _ERROR, "message": summary(end.event)}
    scope = {"name": "shepherd", "version": __version__}
    resource = {"attributes": _attributes({"service.name": "shepherd"})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": scope, "spans": spans}]}]}


def _span(trace: str, id: str, parent: str, name: str, start: Commit, end: Commit, attributes: Json) -> Json:
    return {
        "traceId": trace,
        "spanId": id,
        **({"parentSpanId": parent} if parent else {}),
        "name": name,
        "kind": _CLIENT if attributes.get("gen_ai.operation.name") == "chat" else _INTERNAL,
        "startTimeUnixNano": str(int(start.time * 1e9)),
        "endTimeUnixNano": str(int(max(start.time, end.time) * 1e9)),
        "attributes": _attributes(attributes),
    }


def _described(intent: Any, end: Commit | None) -> tuple[str, Json]:
    outcome: Any = end and end.event
    failure = {"error.type": outcome.error.types[0].rpartition(":")[2]} if outcome and outcome.error else {}
    if isinstance(intent, events.ModelIntent):
        operation = "chat"
        name, attributes = _chat(intent, end)
    elif isinstance(intent, events.TaskStart | events.WrapIntent):
        operation, name = "invoke_agent", getattr(intent, "name", "command")
        attributes = {"gen_ai.agent.name": name, "shepherd.call": summary(intent)}
    else:
        operation, name = "execute_tool", getattr(intent, "name", intent.kind.partition(".")[0])
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.arguments": _json(getattr(intent, "args", None) or intent),
            "gen_ai.tool.call.result": outcome and _json(getattr(outcome, "result", outcome)),
        }
    return f"{operation} {name}", {"gen_ai.operation.name": operation, **attributes, **failure}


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
            "gen_ai.usage.cache_creation.input_tokens": end.usage.cache_write_tokens,
        }
    return model, found


def _message(message: Message) -> Json:
    images = [
        {"type": "blob", "modality": "image", "mime_type": each.media_type, "content": each.base64}
        for each in message.images
    ]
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
    return codec.encode(value).decode()


def _value(value: object) -> Json:
    if isinstance(value, list):
        return {"arrayValue": {"values": [_value(each) for each in value]}}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"doubleValue": value} if isinstance(value, float) else {"stringValue": str(value)}


def _attributes(values: Json) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in values.items() if value is not None]
