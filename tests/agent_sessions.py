"""A scripted working session for the real Claude Code and Codex, which are in the directory $AGENT_BIN.

It installs a package, starts a server and a subagent in the background, edits files, and ends the server by its id.
"""

import io
import json
import re
import tarfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from model_server import codex_shell

import shepherd as sp

NO_TELEMETRY = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"
SERVER = "python3 -m http.server 8123"


class Claude:
    program = "claude"
    command = ("claude", "-p", "Do it.", "--dangerously-skip-permissions")
    conversation, fields = "messages", ("tools", "system")
    stopped = "Successfully stopped task"

    def shell(self, command):
        return "Bash", {"command": command}

    def in_background(self, command):
        return "Bash", {"command": command, "run_in_background": True}

    def stop(self, text):
        return "TaskStop", {"task_id": re.search(r"background with ID: (\w+)", text)[1]}

    def spawn(self):
        return "Agent", {"description": "Look", "prompt": "Look around.", "run_in_background": True}

    def is_subagent(self, body):
        return "cc_is_subagent=true" in json.dumps(body["system"])

    def has_tools(self, body):
        return bool(body.get("tools"))


class Codex:
    program = "codex"
    command = ("codex", "-c", "analytics.enabled=false", "--disable", "plugins", "exec", "Do it.")
    conversation, fields = "input", ()
    stopped = "Keyboard interrupt received"

    def shell(self, command):
        return codex_shell(command, yield_time_ms=30_000)

    def in_background(self, command):
        return codex_shell(command, yield_time_ms=250, tty=True)

    def stop(self, text):
        arguments = {"session_id": int(re.search(r'session_id\\+":(\d+)', text)[1]), "chars": "\x03"}
        arguments["yield_time_ms"] = 10_000  # It returns once the server has ended.
        return "exec", {"input": f"text(await tools.write_stdin({json.dumps(arguments)}))"}

    def spawn(self):
        return "collaboration__spawn_agent", {"task_name": "look", "message": "Look around."}

    def is_subagent(self, body):
        return json.loads(body["client_metadata"]["x-codex-turn-metadata"])["thread_source"] == "subagent"

    def has_tools(self, body):
        return any(item.get("tools") for item in (body, *body["input"]))


AGENTS = {each.program: each for each in (Claude(), Codex())}


class _Registry(BaseHTTPRequestHandler):
    """Has the npm package `tiny`, and notes every other path that it is asked for."""

    def do_GET(self):
        data = b""
        if self.path == "/tiny":
            tarball = {"tarball": f"http://{self.server.address}/tiny.tgz"}
            versions = {"1.0.0": {"name": "tiny", "version": "1.0.0", "dist": tarball}}
            data = json.dumps(
                {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
            ).encode()
        elif self.path == "/tiny.tgz":
            manifest, buffer = b'{"name": "tiny", "version": "1.0.0"}', io.BytesIO()
            with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
                member = tarfile.TarInfo("package/package.json")
                member.size = len(manifest)
                archive.addfile(member, io.BytesIO(manifest))
            data = buffer.getvalue()
        else:
            self.server.ran.append(self.path[1:])
        self.send_response(200)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        """Keep the tests' output clean."""


@contextmanager
def registry():
    """Its `address` is HOST:PORT, and `ran` has the name of each scripted command that has run."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Registry) as server:
        server.address, server.ran = f"127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Script:
    """The script of a `ModelServer`. Each command tells the registry its name, such as `main-4`, as it starts."""

    def __init__(self, agent, address, calls, subagent_seconds=0.3):
        """`calls` is the number of the main conversation's model calls."""
        self.agent, self._address, self._subagent_seconds = agent, address, subagent_seconds
        self.task = sp.wrap(agent.command)
        self._subagent_has_run = threading.Event()
        self.commands = calls - 3
        """How many commands it runs before it ends the server. Lower it to have a fork finish early."""

    def __call__(self, body):
        text = json.dumps(body[self.agent.conversation])
        if not self.agent.has_tools(body):
            return "A title"
        if self.agent.is_subagent(body):
            time.sleep(self._subagent_seconds)
            if done := len(set(re.findall(r"/sub-\d+", text))):
                self._subagent_has_run.set()
            return self.agent.shell(self._named(f"sub-{done}", "ls")) if done < 2 else "Looked."
        done = len(set(re.findall(r"/main-\d+", text)))
        if self.is_stop(text) or self.commands <= done < 2:
            return "Done."
        if done >= self.commands:
            self._subagent_has_run.wait(60)  # Codex would end without it.
            return self.agent.stop(text)
        if done == 2 and "Look around." not in text:
            return self.agent.spawn()
        if done == 1:
            return self.agent.in_background(f": /main-1; {SERVER}")  # It may start after its call has ended.
        install = (
            f"npm install --no-audit --no-update-notifier --prefix . --registry http://{self._address} tiny"
        )
        work = f"echo {done} >> NOTES; git status --short; curl -s --retry-connrefused --retry 3 localhost:8123/NOTES"
        return self.agent.shell(self._named(f"main-{done}", work if done else install))

    def is_stop(self, text):
        """Whether the text has the call that ends the server."""
        return bool(re.search(r"task_id\W+: |write_stdin\(\{", text))

    def _named(self, name, command):
        return f"curl -s http://{self._address}/{name}; {command}"
