"""A scripted model behind a real HTTP server on loopback: Chat Completions, Responses, Messages and Gemini.

    with ModelServer([("bash", {"command": "ls"}), "Done."]) as server:
        os.environ.update(server.env)

The script is a list, whose Nth item answers a request that holds N assistant turns, or a function of the
request's body. An item is a text, a `(tool, arguments)` tuple, a list of those, an `Answer` or a `Raw`.

In Responses, a call takes the form in which the request offers its tool. So for Codex, `("exec", {"input": CODE})`
is a custom tool's call, and `("collaboration__spawn_agent", {...})` a call in a namespace.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
PROVIDERS = ("openai", "openai-responses", "anthropic")
FORMATS = (*PROVIDERS, "gemini")
"""What a wrapped agent may speak."""


@dataclass
class Answer:
    """A reply in full. A dict among the parts is sent as it is: a block, an item, or fields of a delta."""

    parts: object = ""
    stop: str = ""
    """Empty, or "length", or "refusal"."""
    input: int = 100
    """Cached and written tokens included."""
    output: int = 10
    cached: int = 0
    written: int = 0
    drop: int = 0
    """Hang up with this many of the stream's last events unsent."""
    midway: Callable[[], object] | None = None
    """Called after the stream's second event, so it can hold up a reply that has begun."""


@dataclass
class Raw:
    """An HTTP response, spelt out. A body that is not text is sent as JSON."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


def fault(status, message="scripted fault", retry_after=0.001):
    """An error in the shape that all three APIs share."""
    body = {"type": "error", "error": {"type": "error", "message": message}}
    return Raw(status, body, {"retry-after": str(retry_after)})


def turn(body):
    """How many assistant turns a request holds, in any of the formats."""
    if "messages" in body:
        return sum(message["role"] == "assistant" for message in body["messages"])
    if "contents" in body:
        return sum(content.get("role") == "model" for content in body["contents"])
    if isinstance(body.get("input"), str):
        return 0
    own = [
        item.get("role") == "assistant" or item.get("type", "").endswith(("_call", "reasoning"))
        for item in body.get("input") or ()
    ]
    return sum(now and not before for before, now in zip([False, *own], own, strict=False))


def codex_shell(command, **arguments):
    """The call with which Codex runs a command. The other arguments are those of its `exec_command`."""
    return "exec", {"input": f"text(await tools.exec_command({json.dumps({'cmd': command, **arguments})}))"}


def _halves(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def _json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _chat(parts, answer, tag, body):
    about = {"id": f"chat_{tag}", "object": "chat.completion.chunk", "created": 1, "model": "test"}

    def chunk(delta, reason=None):
        return {**about, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    yield chunk({"role": "assistant", "content": None})
    calls = 0
    for part in parts:
        if isinstance(part, dict):
            yield chunk(part)
        elif isinstance(part, str):
            kind = "refusal" if answer.stop == "refusal" else "content"
            yield from (chunk({kind: piece}) for piece in _halves(part))
        else:
            call = {"index": calls, "id": f"call_{tag}_{calls}", "type": "function"}
            yield chunk({"tool_calls": [{**call, "function": {"name": part[0], "arguments": ""}}]})
            for piece in _halves(_json(part[1])):
                yield chunk({"tool_calls": [{"index": calls, "function": {"arguments": piece}}]})
            calls += 1
    yield chunk({}, "length" if answer.stop == "length" else "tool_calls" if calls else "stop")
    details = {"cached_tokens": answer.cached, "cache_write_tokens": answer.written}
    usage = {"prompt_tokens": answer.input, "completion_tokens": answer.output}
    usage["total_tokens"] = answer.input + answer.output
    yield {**about, "choices": [], "usage": {**usage, "prompt_tokens_details": details}}


def _responses_call(name, arguments, body):
    items = [item for item in body.get("input") or () if isinstance(item, dict)]
    for group in (tool for holder in (body, *items) for tool in holder.get("tools") or ()):
        namespace = {"namespace": group["name"]} if group["type"] == "namespace" else {}
        for tool in group["tools"] if namespace else [group]:
            if name in (tool.get("name"), f"{group.get('name')}__{tool.get('name')}"):
                call = {"name": tool["name"], **namespace}
                if tool["type"] == "custom":
                    return {"type": "custom_tool_call", **call, "input": arguments["input"]}
                return {"type": "function_call", **call, "arguments": _json(arguments)}
    return {"type": "function_call", "name": name, "arguments": _json(arguments)}


def _responses(parts, answer, tag, body):
    response = {"id": f"resp_{tag}", "object": "response", "status": "in_progress", "output": []}
    yield {"type": "response.created", "response": response}
    output = []
    for index, part in enumerate(parts):
        pieces = []
        if isinstance(part, dict):
            item = part
        elif isinstance(part, str):
            pieces = _halves(part)
            content = {"type": "output_text", "text": part, "annotations": []}
            if answer.stop == "refusal":
                content, pieces = {"type": "refusal", "refusal": part}, []
            item = {"type": "message", "id": f"msg_{tag}_{index}", "role": "assistant", "content": [content]}
        else:
            ids = {"id": f"fc_{tag}_{index}", "call_id": f"call_{tag}_{index}"}
            item = {**_responses_call(*part, body), **ids}
        begun = {**item, "content": []} if item["type"] == "message" else {"type": item["type"]}
        yield {"type": "response.output_item.added", "output_index": index, "item": begun}
        for piece in pieces:
            yield {"type": "response.output_text.delta", "output_index": index, "delta": piece}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
        output.append({key: value for key, value in item.items() if key != "encrypted_content"})
    details = {"cached_tokens": answer.cached, "cache_write_tokens": answer.written}
    usage = {"input_tokens": answer.input, "output_tokens": answer.output, "input_tokens_details": details}
    usage |= {"total_tokens": answer.input + answer.output, "output_tokens_details": {"reasoning_tokens": 0}}
    response = {**response, "status": "completed", "output": output, "usage": usage}
    if answer.stop == "length":
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    yield {"type": f"response.{response['status']}", "response": response}


def _messages(parts, answer, tag, body):
    usage = {
        "input_tokens": answer.input - answer.cached - answer.written,
        "cache_read_input_tokens": answer.cached,
        "cache_creation_input_tokens": answer.written,
        "output_tokens": 1,
    }
    message = {"id": f"msg_{tag}", "type": "message", "role": "assistant", "content": [], "usage": usage}
    message["model"] = "test"
    yield {"type": "message_start", "message": message}
    for index, part in enumerate(parts):
        if isinstance(part, str):
            block = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _halves(part)]
        elif isinstance(part, tuple):
            block = {"type": "tool_use", "id": f"toolu_{tag}_{index}", "name": part[0], "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": each} for each in _halves(_json(part[1]))]
        elif part["type"] == "thinking":
            block = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _halves(part["thinking"])]
            deltas.append({"type": "signature_delta", "signature": part["signature"]})
        else:
            block, deltas = part, []
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ordinary = "tool_use" if any(isinstance(part, tuple) for part in parts) else "end_turn"
    reason = {"length": "max_tokens", "": ordinary}.get(answer.stop, answer.stop)
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": reason},
        "usage": {"output_tokens": answer.output},
    }
    yield {"type": "message_stop"}


def _gemini(parts, answer, tag, body):
    """Calls have no ids, as with most of Gemini's models."""
    pieces = []
    for part in parts:
        if isinstance(part, str):
            pieces += [{"text": piece} for piece in _halves(part)]
        elif isinstance(part, tuple):
            pieces.append(
                {"functionCall": {"name": part[0], "args": part[1]}, "thoughtSignature": "c2lnbmVk"}
            )
        else:
            pieces.append(part)
    for piece in pieces:
        yield {
            "candidates": [{"content": {"role": "model", "parts": [piece]}}],
            "responseId": f"gemini_{tag}",
        }
    reason = {"length": "MAX_TOKENS", "refusal": "SAFETY", "": "STOP"}[answer.stop]
    usage = {"promptTokenCount": answer.input, "candidatesTokenCount": answer.output}
    usage |= {"cachedContentTokenCount": answer.cached, "totalTokenCount": answer.input + answer.output}
    yield {"candidates": [{"finishReason": reason}], "usageMetadata": usage}


def _whole_gemini(events):
    parts = [event["candidates"][0]["content"]["parts"][0] for event in events[:-1]]
    candidate = {**events[-1]["candidates"][0], "content": {"role": "model", "parts": parts}}
    return {**events[-1], "candidates": [candidate]}


def _whole_chat(events):
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    message = {"role": "assistant", "content": "".join(each.get("content") or "" for each in deltas) or None}
    for piece in (piece for each in deltas for piece in each.get("tool_calls", ())):
        if "id" in piece:
            message.setdefault("tool_calls", []).append(
                {key: piece[key] for key in ("id", "type", "function")}
            )
        else:
            message["tool_calls"][-1]["function"]["arguments"] += piece["function"]["arguments"]
    choice = {"index": 0, "message": message, "finish_reason": events[-2]["choices"][0]["finish_reason"]}
    return {**events[-1], "object": "chat.completion", "choices": [choice]}


def _whole_messages(events):
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        for key in event["delta"].keys() - {"type"}:
            blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + event["delta"][key]
    for block in (block for block in blocks if "partial_json" in block):
        block["input"] = json.loads(block.pop("partial_json"))
    message, end = events[0]["message"], events[-2]
    return {**message, **end["delta"], "content": blocks, "usage": {**message["usage"], **end["usage"]}}


_WHOLE = {
    _chat: _whole_chat,
    _responses: lambda events: events[-1]["response"],
    _messages: _whole_messages,
    _gemini: _whole_gemini,
}
_FORMATS = {
    "/v1/chat/completions": _chat,
    "/v1/responses": _responses,
    "/v1/messages": _messages,
    "generateContent": _gemini,
    "streamGenerateContent": _gemini,
}
_RAW_ONLY = ("/v1/completions", "/generate", "/completion", "/v1/responses/compact")
_COUNTS = ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "countTokens")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._look_up({"object": "list", "data": [{"id": "listed"}]})

    def _look_up(self, found):
        self.server.owner.lookups.append(
            (self.path, {name.lower(): each for name, each in self.headers.items()})
        )
        self._send_raw(Raw(200, found))

    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        method = self.path.partition("?")[0].rpartition(":")[2]  # Gemini's paths end in MODEL:METHOD.
        if method in _COUNTS:
            self._look_up({"input_tokens": 42, "totalTokens": 42})
            return
        events = _FORMATS.get(method)
        known = events or method in _RAW_ONLY
        item = (
            self.server.owner.answer(data, self.headers, self.path)
            if known
            else fault(404, "no such endpoint")
        )
        with suppress(ConnectionError):  # The client may have given up.
            if isinstance(item, Raw):
                self._send_raw(item)
            else:
                answer = item if isinstance(item, Answer) else Answer(item)
                parts = answer.parts if isinstance(answer.parts, list) else [answer.parts]
                body = json.loads(data)
                stream = list(events(parts, answer, turn(body), body))
                if body.get("stream") or method == "streamGenerateContent":
                    self._stream(stream, answer)
                else:
                    self._send_raw(Raw(200, _WHOLE[events](stream)))

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "connection": self.server.owner.connection}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_raw(self, raw):
        data = _json(raw.body).encode()
        self._begin(
            raw.status, {"content-type": "application/json", "content-length": len(data), **raw.headers}
        )
        self.wfile.write(data)

    def _stream(self, events, answer):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for number, event in enumerate(events[: len(events) - answer.drop]):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self._chunk(f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n")
            if number == 1 and answer.midway:
                answer.midway()
        if not answer.drop:
            if "choices" in events[0]:
                self._chunk("data: [DONE]\n\n")
            self._chunk("")

    def _chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *arguments):
        """Keep the tests' output clean."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class ModelServer:
    """`requests` holds the bodies received, and `sent`, `headers` and `paths` the rest. `script` can be replaced.

    Token counts and model lists are not scripted, and `lookups` holds the path and headers of each.
    """

    def __init__(self, script, connection="close"):
        self.script, self.connection = script, connection
        self.requests, self.sent, self.headers, self.paths, self.lookups = [], [], [], [], []
        self._lock = threading.Lock()

    def answer(self, data, headers, path):
        body = json.loads(data)
        with self._lock:
            self.requests.append(body)
            self.sent.append(data)
            self.paths.append(path)
            self.headers.append({name.lower(): value for name, value in headers.items()})
        if callable(self.script):
            return self.script(body)
        if (number := turn(body)) >= len(self.script):
            return fault(400, f"the script has no reply for turn {number + 1}")
        return self.script[number]

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GEMINI_API_KEY": KEY,
        }
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
