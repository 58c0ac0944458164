"""Real programs carry on in two siblings at once, and from a past commit in a new process.

Each keeps a counter in its memory alone. One that started again would warn, and count from the start.
"""

import asyncio
import os
import shutil
import sys
from typing import NamedTuple

import pytest
from helpers import PYTHON, cli, out, write
from live import revival
from servers import POSTGRES, PSQL, START_POSTGRES

import shepherd as sp

SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin"
VITE = os.environ.get("VITE_MODULES", "/absent")
"""A node_modules that has Vite."""


class Program(NamedTuple):
    needs: str
    start: str
    count: str
    """A command that adds 1 to the counter, and prints it."""
    files: dict | None = None
    ready: str = "true"


def request(port, path):
    text = f"GET /{path} HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n"
    return f"exec 3<>/dev/tcp/127.0.0.1/{port} && printf '{text}' >&3"


def get(port, path=""):
    return f"{request(port, path)} && tail -n1 <&3"


def listens(port):
    return f"(: <>/dev/tcp/127.0.0.1/{port})"


def typed(line):
    """Type a line that prints to the FIFO `said`."""
    return f"echo {line} > keys; cat said"


ON_A_TERMINAL = """
import os, pty, select, sys
keys = os.open("keys", os.O_RDWR)
pid, master = pty.fork()
if not pid:
    os.execvp(sys.argv[1], sys.argv[1:])
while True:
    for fd in select.select([keys, master], [], [])[0]:
        data = os.read(fd, 4096)
        if fd == keys:
            os.write(master, data)
"""
THREADED = """
import http.server, itertools, queue, threading
numbers = queue.Queue(1)
threading.Thread(target=lambda: [numbers.put(n) for n in itertools.count(1)]).start()
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d\\n" % numbers.get())
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
NODE = """
const { Worker } = require("worker_threads");
const worker = new Worker(`let n = 0; const { parentPort } = require("worker_threads");
    parentPort.on("message", () => parentPort.postMessage(++n));`, { eval: true });
require("http").createServer((_, response) => {
    worker.once("message", (n) => response.end(n + "\\n")).postMessage(0);
}).listen(8000, "127.0.0.1");
"""
NGINX = """
pid nginx.pid; error_log error.log; worker_processes 1; user root;
events {}
http {
    access_log access.log;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server { listen 127.0.0.1:8000; location / { return 200 "$connection\\n"; } }
}
"""
JUPYTER = """
import sys, jupyter_client
client = jupyter_client.BlockingKernelClient(connection_file="kernel.json")
client.load_connection_file()
client.start_channels(iopub=False, stdin=False, hb=False, control=False)
reply = client.execute(sys.argv[1], user_expressions={"n": "n"}, reply=True, timeout=60)
print(reply["content"]["user_expressions"]["n"]["data"]["text/plain"])
"""
VITE_CONFIG = """
import { readFileSync } from "node:fs";
const texts = new Set();  // One write can give two events: the file is emptied first.
export default { plugins: [{ name: "count", configureServer(server) {
    server.watcher.on("change", (file) => { texts.add(readFileSync(file, "utf8")); texts.delete(""); });
    server.middlewares.use("/changes", (_, response) => response.end(texts.size + "\\n"));
} }] };
"""
JAVA = """
import java.net.*;
public class Counter {
    public static void main(String[] arguments) throws Exception {
        var server = new ServerSocket(8000);
        for (int n = 0; ; ) try (var client = server.accept()) {
            if (client.getInputStream().read(new byte[999]) < 0) continue;
            System.gc();
            client.getOutputStream().write((++n + "\\n").getBytes());
        }
    }
}
"""
PROGRAMS = {
    "bash on a pty": Program(
        "bash",
        f"mkfifo keys said; {PYTHON} terminal.py bash --norc -i &",
        typed("'n=$((n + 1)); /bin/echo $n | cat > said'"),
        {"terminal.py": ON_A_TERMINAL},
    ),
    "tmux": Program(
        "tmux",
        "mkfifo said; SHELL=/bin/bash tmux new -d 'bash --norc'",
        "tmux send-keys 'echo $((++n)) > said' Enter; cat said",
    ),
    "a Python REPL": Program(
        "bash",
        f"mkfifo keys said; {PYTHON} terminal.py {PYTHON} -ic 'n = 0' &",
        typed("""'n += 1; print(n, file=open("said", "w"))'"""),
        {"terminal.py": ON_A_TERMINAL},
    ),
    "a threaded HTTP server": Program(
        "bash", f"{PYTHON} server.py &", get(8000), {"server.py": THREADED}, listens(8000)
    ),
    "Node with a worker": Program("node", "node server.js &", get(8000), {"server.js": NODE}, listens(8000)),
    "Redis": Program(
        "redis-server", "redis-server --daemonize yes --save ''", "redis-cli incr n", ready=listens(6379)
    ),
    "PostgreSQL": Program(
        f"{POSTGRES}/postgres",
        f"{START_POSTGRES} mkfifo keys said; {PSQL} <> keys & echo 'CREATE TEMPORARY SEQUENCE n;' > keys",
        f"""{PSQL} -c 'CHECKPOINT' && echo "SELECT nextval('n') \\\\g said" > keys; cat said""",
    ),
    "nginx": Program(
        "nginx", '/usr/sbin/nginx -p "$PWD" -e error.log -c nginx.conf', get(8000), {"nginx.conf": NGINX}
    ),
    "a Jupyter kernel": Program(
        os.path.join(os.path.dirname(sys.executable), "jupyter-kernel"),
        f'env -u JPY_PARENT_PID {PYTHON} -m ipykernel -f "$PWD/kernel.json" &',
        f"{PYTHON} client.py 'n = globals().get(\"n\", 0) + 1'",
        {"client.py": JUPYTER},
        "test -s kernel.json",
    ),
    "a Vite dev server": Program(
        f"{VITE}/vite/bin/vite.js",
        f"node {VITE}/vite/bin/vite.js --host 127.0.0.1 --port 8000 &",
        f"""before=$({get(8000, "changes")}); until [ "$({get(8000, "changes")})" != $before ]; do
        word=w$RANDOM; echo "export default '$word'" > main.js
        for _ in $(seq 100); do [ "$({get(8000, "changes")})" != $before ] && break; sleep 0.05; done; done
        ({request(8000, "main.js")}; grep -q $word <&3) && {get(8000, "changes")}""",
        {"vite.config.mjs": VITE_CONFIG, "main.js": "export default 0"},
        f"({get(8000, 'main.js')}) && sleep 1",
    ),
    "a JVM": Program("javac", "java Counter.java &", get(8000), {"Counter.java": JAVA}, listens(8000)),
}


@pytest.mark.filterwarnings("ignore:.* is back, but its connection")
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
async def test_it_carries_on(project, program, monkeypatch):
    if not shutil.which(program.needs, path=SYSTEM_PATH):
        pytest.skip(f"needs {program.needs}")
    monkeypatch.setenv("SHEPHERD_EXPOSE", VITE)
    for name, text in (program.files or {}).items():
        write(project / name, text)
    async with sp.open(project) as root:
        await out(root, f"{program.start}\nuntil {program.ready}; do sleep 0.05; done &> /dev/null")
        assert [await out(root, program.count) for _ in range(2)] == ["1\n", "2\n"]
        past = root.head
        siblings = [await root.fork() for _ in range(2)]
        for expected in ("3\n", "4\n"):
            assert await asyncio.gather(*(out(each, program.count) for each in siblings)) == [expected] * 2
        assert revival(siblings[0]).restored == revival(siblings[0]).commands
        assert await out(await siblings[0].fork(), program.count) == "5\n"
        assert await out(root, program.count) == "3\n"
    cli(project, "fork", f"main@{past.index}", "later")
    done = cli(project, "exec", "later", "--", program.count)
    assert done.stdout == "3\n" and "started again" not in done.stderr
