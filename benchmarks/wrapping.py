"""What the gateway and its snapshot add to a wrapped agent's model call."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from common import Table, Times, make_project
from model_server import ModelServer

import shepherd as sp

# It changes a file before each call, and makes the call both ways, so that both see the same load.
_AGENT = """
import http.client, json, os, sys, time, urllib.parse
direct, calls, made = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.mkdir("made")
for n in range(made):
    open(f"made/{n}", "w").write(str(n))
tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
messages, times = [{"role": "user", "content": "Go."}], ([], [])
urls = [urllib.parse.urlsplit(url) for url in (direct, os.environ["OPENAI_BASE_URL"])]
connections = [http.client.HTTPConnection(url.netloc) for url in urls]  # kept alive, as the SDKs keep theirs
for n in range(calls):
    open(f"d{n}/f{n * 100}.txt", "a").write("more")
    body = json.dumps({"model": "test", "tools": tools, "messages": messages}).encode()
    for url, connection, samples in zip(urls, connections, times):
        start = time.perf_counter()
        connection.request("POST", url.path + "/chat/completions", body)
        reply = json.load(connection.getresponse())["choices"][0]["message"]
        samples.append(time.perf_counter() - start)
    messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "line\\n" * 400}]
print(json.dumps(times))
"""


async def overhead(table: Table, scratch: Path, args: Namespace) -> None:
    project = make_project(scratch / "project", 20_000)
    with ModelServer(lambda body: ("bash", {"command": "true"}), connection="keep-alive") as server:
        os.environ.update(server.env)
        async with sp.open(project, network="host") as root:
            for made, target in ((0, 20), (2000, 0)):
                agent = [sys.executable, "-c", _AGENT, server.env["OPENAI_BASE_URL"], "50", str(made)]
                direct, wrapped = map(Times, json.loads(await (await root.fork()).run(sp.wrap(agent))))
                added = (wrapped.median - direct.median) * 1000
                table.row(
                    "A wrapped agent's call, 20,000 files"
                    + f", {made:,} more made by the agent" * bool(made),
                    wrapped,
                    f"straight to the scripted server: {direct}",
                    f"{added:.1f} ms more",
                    f"under {target} ms more" if target else "",
                    not target or added < target,
                )
