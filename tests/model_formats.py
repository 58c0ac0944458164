"""A scripted answer as the events of each wire format, and as its whole response."""

import base64
import json
import struct
import zlib


def _halves(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


def as_json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def chat(parts, answer, tag, body):
    about = {"id": f"chat_{tag}", "object": "chat.completion.chunk", "created": 1, "model": answer.model}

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
            for piece in _halves(as_json(part[1])):
                yield chunk({"tool_calls": [{"index": calls, "function": {"arguments": piece}}]})
            calls += 1
    ordinary = "tool_calls" if calls else "stop"
    yield chunk({}, ordinary if answer.stop in ("", "refusal") else answer.stop)
    details = {"cached_tokens": answer.cached, "cache_write_tokens": answer.written}
    usage = {"prompt_tokens": answer.input, "completion_tokens": answer.output}
    usage["total_tokens"] = answer.input + answer.output
    yield {**about, "choices": [], "usage": {**usage, "prompt_tokens_details": details, **answer.usage}}


def _responses_call(name, arguments, body):
    items = [item for item in body.get("input") or () if isinstance(item, dict)]
    for group in (tool for holder in (body, *items) for tool in holder.get("tools") or ()):
        namespace = {"namespace": group["name"]} if group["type"] == "namespace" else {}
        for tool in group["tools"] if namespace else [group]:
            if name in (tool.get("name"), f"{group.get('name')}__{tool.get('name')}"):
                call = {"name": tool["name"], **namespace}
                if tool["type"] == "custom":
                    return {"type": "custom_tool_call", **call, "input": arguments["input"]}
                return {"type": "function_call", **call, "arguments": as_json(arguments)}
    return {"type": "function_call", "name": name, "arguments": as_json(arguments)}


def responses(parts, answer, tag, body):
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


def messages(parts, answer, tag, body):
    usage = {
        "input_tokens": answer.input - answer.cached - answer.written,
        "cache_read_input_tokens": answer.cached,
        "cache_creation_input_tokens": answer.written,
        "output_tokens": 1,
        **answer.usage,
    }
    message = {"id": f"msg_{tag}", "type": "message", "role": "assistant", "content": [], "usage": usage}
    message["model"] = answer.model
    yield {"type": "message_start", "message": message}
    for index, part in enumerate(parts):
        if isinstance(part, str):
            block = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _halves(part)]
        elif isinstance(part, tuple):
            block = {"type": "tool_use", "id": f"toolu_{tag}_{index}", "name": part[0], "input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": each} for each in _halves(as_json(part[1]))
            ]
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


def gemini(parts, answer, tag, body):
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


WHOLE = {
    chat: _whole_chat,
    responses: lambda events: events[-1]["response"],
    messages: _whole_messages,
    gemini: _whole_gemini,
}


def aws_frame(event):
    """An event as Bedrock sends it, in the framing that botocore's eventstream.py reads."""
    fields = {":message-type": "event", ":event-type": "chunk", ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in fields.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))
