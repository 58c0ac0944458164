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
}[api]
body |= {"model": "own", "stream": "stream" in flags}
items = body.get("messages") or body["input"]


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
            return list(map(json.loads, lines)) if body["stream"] else json.loads(text)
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


while True:
    reply, results, text = {"openai": chat, "openai-responses": responses, "anthropic": messages}[api](post())
    if not results:
        break
    items += reply + results
print(text)
