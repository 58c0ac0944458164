"""A small agent on the standard library, which starts quickly: `plain.py API [stream] [retry] [mark]`."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request

api, *flags = sys.argv[1:]
schema = {"type": "object", "properties": {"command": {"type": "string"}}}
task = {"role": "user", "content": os.environ.get("SHEPHERD_TASK") or "Do it."}
system = os.environ.get("PROMPT", f"You are process {os.urandom(4).hex()}1.")
url, body = {
    "openai": (
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        {
            "tools": [{"type": "function", "function": {"name": "bash", "parameters": schema}}],
            "messages": [{"role": "system", "content": system}, task],
        },
    ),
    "openai-responses": (
        os.environ["OPENAI_BASE_URL"] + "/responses",
        {
            "tools": [{"type": "function", "name": "bash", "parameters": schema}],
            "instructions": system,
            "input": [task],
        },
    ),
    "anthropic": (
        os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages",
        {
            "tools": [{"name": "bash", "input_schema": schema}],
            "system": system,
            "max_tokens": 99,
            "messages": [task],
        },
    ),
    "gemini": (
        os.environ["GOOGLE_GEMINI_BASE_URL"]
        + "/v1beta/models/own:"
        + ("streamGenerateContent?alt=sse" if "stream" in flags else "generateContent"),
        {
            "tools": [{"functionDeclarations": [{"name": "bash", "parametersJsonSchema": schema}]}],
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": [{"role": "user", "parts": [{"text": task["content"]}]}],
        },
    ),
}[api]
if api != "gemini":
    body |= {"model": "own", "stream": "stream" in flags}
items = body.get("messages") or body.get("input") or body["contents"]


def post():
    sent = json.loads(json.dumps(body))
    if "mark" in flags and isinstance(last := sent["messages"][-1]["content"], list):
        last[-1]["cache_control"] = {"type": "ephemeral"}
    for _ in range(3 if "retry" in flags else 1):
        try:
            text = urllib.request.urlopen(url, json.dumps(sent).encode()).read().decode()
        except urllib.error.HTTPError as error:
            print("error", error.code, error.headers["retry-after"], error.read().decode())
        else:
            lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
            return list(map(json.loads, lines)) if "stream" in flags else json.loads(text)
    sys.exit(3)


def bash(arguments):
    return subprocess.getoutput(
        (json.loads(arguments) if isinstance(arguments, str) else arguments)["command"]
    )


def chat(answer):
    message = answer["choices"][0]["message"] if not body["stream"] else {"role": "assistant", "content": ""}
    for delta in (event["choices"][0]["delta"] for event in answer) if body["stream"] else ():
        message["content"] += delta.get("content") or ""
        for piece in delta.get("tool_calls", ()):
            if "id" in piece:
                message.setdefault("tool_calls", []).append(piece)
            else:
                message["tool_calls"][-1]["function"]["arguments"] += piece["function"]["arguments"]
    calls = message.get("tool_calls", ())
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": bash(c["function"]["arguments"])} for c in calls
    ]
    return [message], results, message["content"]


def responses(answer):
    output = (answer[-1]["response"] if body["stream"] else answer)["output"]
    calls = [item for item in output if item["type"] == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": c["call_id"], "output": bash(c["arguments"])}
        for c in calls
    ]
    return output, results, "".join(part["text"] for item in output for part in item.get("content", ()))


def messages(answer):
    blocks = [] if body["stream"] else answer["content"]
    for event in answer if body["stream"] else ():
        blocks += [event["content_block"]] if "content_block" in event else []
        for key in event["delta"].keys() - {"type"} if event["type"] == "content_block_delta" else ():
            blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
        if event["type"] == "content_block_stop" and "partial_json" in blocks[-1]:
            blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
    calls = [block for block in blocks if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": c["id"], "content": bash(c["input"])} for c in calls]
    said = "".join(block.get("text", "") for block in blocks)
    return (
        [{"role": "assistant", "content": blocks}],
        [{"role": "user", "content": results}] * bool(calls),
        said,
    )


def gemini(answer):
    """Like Google's Python SDK, it gives its results no ids."""
    candidates = [event["candidates"][0] for event in (answer if "stream" in flags else [answer])]
    assert candidates[-1]["finishReason"]
    parts = [part for each in candidates if "content" in each for part in each["content"]["parts"]]
    calls = [part["functionCall"] for part in parts if "functionCall" in part]
    results = [
        {"functionResponse": {"name": c["name"], "response": {"output": bash(c["args"])}}} for c in calls
    ]
    said = "".join(part.get("text", "") for part in parts)
    return [{"role": "model", "parts": parts}], [{"role": "user", "parts": results}] * bool(calls), said


read = {"openai": chat, "openai-responses": responses, "anthropic": messages, "gemini": gemini}[api]
while True:
    reply, results, text = read(post())
    if not results:
        break
    items += reply + results
print(text)
