"""`openai-responses:NAME`: the Responses API, used without state on the server, so that any turn can be forked."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec.structs import asdict

from shepherd.models.caching import breakpoints
from shepherd.models.hosted import Hosted, StreamCut
from shepherd.models.protocol import Reply, Request
from shepherd.models.wire import Json, openai_text, openai_usage, takes_breakpoints, valid_arguments, with_raw
from shepherd.trace.messages import Message, ToolCall, Usage

_FORMAT = "openai-responses"


class OpenAIResponses(Hosted):
    provider = "openai-responses"
    variables = "OPENAI"
    default_url = "https://api.openai.com/v1"

    def __init__(self, model: str) -> None:
        import openai

        super().__init__(model, openai, openai.AsyncOpenAI)

    def body(self, request: Request) -> Json:
        marked = breakpoints(request) if takes_breakpoints(self.model) else None
        # Strict mode would make every optional parameter a required one.
        tools = [{"type": "function", **asdict(tool), "strict": False} for tool in request.tools]
        return {
            "store": False,
            "include": ["reasoning.encrypted_content"] if _may_reason(self.model) else None,
            "temperature": request.temperature,
            "max_output_tokens": request.max_output_tokens,
            "prompt_cache_key": request.cache_key or None,
            "tools": tools or None,
            "input": [
                item
                for number, message in enumerate(request.messages)
                for item in to_items(message, None if marked is None else number in marked)
            ],
        }

    def send(self, body: Json) -> Any:
        return self.client.responses.with_streaming_response.create(
            model=self.model, stream=True, extra_body=body
        )

    @staticmethod
    async def gather(events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        response: Json | None = None
        done: list[tuple[int, Json]] = []
        async for event in events:
            match event.get("type"):
                case "response.output_text.delta":
                    on_text(event["delta"])
                case "response.output_item.done":
                    done.append((event.get("output_index", len(done)), event["item"]))
                case "response.completed" | "response.incomplete":
                    response = event["response"]
                case "response.failed":
                    raise StreamCut(event["response"].get("error") or "the response failed")
        if response is None:
            raise StreamCut("no final event")
        # Encrypted reasoning is to be taken from each item's own event. An item that was cut off may have none.
        items = [item for _, item in sorted(done, key=lambda pair: pair[0])]
        return {**response, "output": items + (response.get("output") or [])[len(items) :]}

    def read(self, response: Json, request: Request) -> Reply:
        items: list[Json] = response["output"]
        while items and items[-1]["type"] == "reasoning":
            items.pop()  # The API rejects reasoning that is sent back without the item that it led to.
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        calls = []
        for item in items:
            if item["type"] == "function_call":
                call = ToolCall(item["name"], item.get("arguments") or "{}", item["call_id"])
                calls.append(call)
                item["arguments"] = valid_arguments(call)
        text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        message = Message("assistant", text, tuple(calls))
        reason = (response.get("incomplete_details") or {}).get("reason")
        refused = reason == "content_filter" or any(part["type"] == "refusal" for part in parts)
        usage = read_usage(response)
        # llama.cpp calls a reply completed even when it ran into the limit.
        cut = response.get("status") == "incomplete" or (
            request.max_output_tokens is not None and usage.output_tokens == request.max_output_tokens
        )
        stop = "length" if cut else ""
        return Reply(
            with_raw(message, _FORMAT, items, to_items(message)),
            usage,
            "refusal" if refused else stop,
            {"response_id": response.get("id")},
        )


def read_usage(response: Json) -> Usage:
    return openai_usage(response, "input", "output")


def _may_reason(model: str) -> bool:
    return not model.startswith(("gpt-3", "gpt-4"))


def to_items(message: Message, marked: bool | None = None) -> list[Json]:
    if items := message.raw.get(_FORMAT):
        return list(items)
    if message.role != "assistant":
        text = openai_text(message.content, "input_text", marked)
        if message.role == "tool":
            return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": text}]
        return [{"type": "message", "role": message.role, "content": text}]
    calls: list[Json] = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": valid_arguments(call)}
        for call in message.tool_calls
    ]
    said: Json = {"type": "message", "role": "assistant", "content": message.content}
    return [said, *calls] if message.content or not calls else calls
