"""A scripted model behind a real HTTP server on loopback: Chat Completions, Responses, Messages and Gemini.

    with ModelServer([("bash", {"command": "ls"}), "Done."]) as server:
        os.environ.update(server.env)

The script is a list, whose Nth item answers a request that holds N assistant turns, or a function of the
request's body. An item is a text, a `(tool, arguments)` tuple, a list of those, an `Answer` or a `Raw`.

In Responses, a call takes the form in which the request offers its tool. So for Codex, `("exec", {"input": CODE})`
is a custom tool's call, and `("collaboration__spawn_agent", {...})` a call in a namespace.

A request that a real server would refuse is refused, and never reaches the script: see `provider_rules`.
"""

import json
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from model_formats import WHOLE, as_json, aws_frame, chat, gemini, messages, responses
from provider_rules import Asked, refusal

KEY = "sk-test-0123456789abcdef"
PROVIDERS = ("openai", "openai-responses", "anthropic")
FORMATS = (*PROVIDERS, "gemini")
"""What a wrapped agent may speak."""


@dataclass
class Answer:
    """A reply in full. A dict among the parts is sent as it is: a block, an item, or fields of a delta."""

    parts: object = ""
    stop: str = ""
    """Empty, or "length", or "refusal", or a reason in the format's own words."""
    input: int = 100
    """Cached and written tokens included."""
    output: int = 10
    cached: int = 0
    written: int = 0
    drop: int = 0
    """Hang up with this many of the stream's last events unsent."""
    midway: Callable[[], object] | None = None
    """Called after the stream's second event, so it can hold up a reply that has begun."""
    model: str = "test"
    usage: dict = field(default_factory=dict)
    """More fields for the usage, in Chat Completions and Messages."""


@dataclass
class Raw:
    """An HTTP response, spelt out. A body that is neither text nor bytes is sent as JSON."""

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


_FORMATS = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "generateContent": gemini,
    "streamGenerateContent": gemini,
}
_RAW_ONLY = ("/v1/completions", "/generate", "/completion", "/v1/responses/compact")
_COUNTS = ("/v1/messages/count_tokens", "/v1/responses/input_tokens", "countTokens")
_AWS_STREAM = {"content-type": "application/vnd.amazon.eventstream"}
_OTHER_PATHS = (
    ("gemini", r"/v1beta/openai(?P<route>/.+)"),
    ("azure", r"/openai(/v1|/deployments/[^/]+)?(?P<route>/chat/completions|/responses)"),
    ("bedrock", r"/model/(?P<model>[^/]+)/invoke-with-response-stream"),
    (
        "vertex",
        r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/(?P<model>[^/]+):streamRawPredict",
    ),
    *((name, rf"/{name}/v1(?P<route>/.+)") for name in ("deepseek", "openrouter", "ollama", "local")),
)


def _locate(path):
    """The server that a path stands for, its route at OpenAI or Anthropic, and the model if the path names it."""
    for server, pattern in _OTHER_PATHS:
        if found := re.fullmatch(pattern, unquote(path)):
            parts = found.groupdict()
            return server, "/v1" + parts.get("route", "/messages"), parts.get("model")
    return "", path.rpartition(":")[2], None  # Gemini's own paths end in MODEL:METHOD.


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
        server, method, model = _locate(self.path.partition("?")[0])
        if method in _COUNTS:
            self._look_up({"input_tokens": 42, "totalTokens": 42})
            return
        events = _FORMATS.get(method)
        known = events or method in _RAW_ONLY
        owner, body = self.server.owner, json.loads(data)
        headers = {name.lower(): value for name, value in self.headers.items()}
        if not known or method in owner.unserved:
            item = fault(404, "no such endpoint")
        elif error := refusal(Asked(server, method, model or str(body.get("model")), body, headers)):
            owner.refused.append(error)
            item = Raw(400, error)
        else:
            item = owner.answer(data, self.headers, self.path)
        with suppress(ConnectionError):  # The client may have given up.
            if isinstance(item, Raw):
                self._send_raw(item)
            else:
                answer = item if isinstance(item, Answer) else Answer(item)
                parts = answer.parts if isinstance(answer.parts, list) else [answer.parts]
                stream = list(events(parts, answer, turn(body), body))
                if server == "bedrock":
                    self._send_raw(
                        Raw(
                            200,
                            b"".join(map(aws_frame, stream)),
                            {"content-type": "application/vnd.amazon.eventstream"},
                        )
                    )
                elif body.get("stream") or method == "streamGenerateContent":
                    self._stream(stream, answer)
                else:
                    self._send_raw(Raw(200, WHOLE[events](stream)))

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "connection": self.server.owner.connection}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_raw(self, raw):
        data = raw.body if isinstance(raw.body, bytes) else as_json(raw.body).encode()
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
    `refused` holds the errors that the rules gave. Routes that are put in `unserved` draw a 404.
    """

    def __init__(self, script, connection="close"):
        self.script, self.connection = script, connection
        self.requests, self.sent, self.headers, self.paths, self.lookups = [], [], [], [], []
        self.refused, self.unserved = [], set()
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

    def env_of(self, provider):
        """The variables that lead a provider here, beyond those in `env`. They leave no SDK looking for a login."""
        if provider in ("deepseek", "openrouter", "ollama", "local"):
            return {
                f"{provider.upper()}_BASE_URL": f"{self.url}/{provider}/v1",
                f"{provider.upper()}_API_KEY": KEY,
            }
        return {
            "azure": {"AZURE_OPENAI_ENDPOINT": self.url, "AZURE_OPENAI_API_KEY": KEY},
            "bedrock": {
                "ANTHROPIC_BEDROCK_BASE_URL": self.url,
                "AWS_REGION": "us-east-1",
                "AWS_ACCESS_KEY_ID": "AKIATEST",
                "AWS_SECRET_ACCESS_KEY": "secret-for-tests",
                "AWS_SESSION_TOKEN": KEY,
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "AWS_EC2_METADATA_DISABLED": "true",
            },
            "vertex": {
                "ANTHROPIC_VERTEX_BASE_URL": f"{self.url}/v1",
                "ANTHROPIC_VERTEX_PROJECT_ID": "project",
                "CLOUD_ML_REGION": "global",
                "CLOUDSDK_AUTH_ACCESS_TOKEN": KEY,
                "NO_GCE_CHECK": "true",
            },
        }.get(provider, {})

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
