"""How much of a fork's first request comes from llama-server's prompt cache, by the server's own counters.

    python benchmarks/prompt_cache.py MODEL.gguf

The built-in agent runs in text mode. A grammar holds the model to reading one file a turn, so that even a tiny
model lasts the whole run. Each fork then gets a note of its own and takes one turn. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import shepherd as sp

GRAMMAR = r'root ::= "```bash\ncat part" [0-9] ".py\n```"'
NOTES = ["Look for bugs.", "Check the names.", "Mind the limits.", "Compare the totals."]
SHARED_TARGET, TOTAL_TARGET = 0.99, 0.95


@sp.task
async def review() -> str:
    """Read the files part0.py to part9.py, one at a time, and say what they compute."""


class Llama:
    """A llama-server on loopback. Each `running` block starts with an empty cache."""

    def __init__(self, program, model, slots):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        flags = f"--host 127.0.0.1 --port {self.port} -np {slots} -kvu -c 8192 -t 1 -fa off -ctk f32 -ctv f32"
        self._command = [program, "-m", model, *flags.split(), "--jinja", "--seed", "1", "--grammar", GRAMMAR]

    def call(self, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def tokens(self, messages):
        turns = [{"role": message.role, "content": message.content} for message in messages]
        prompt = self.call("/apply-template", {"messages": turns})["prompt"]
        return self.call("/tokenize", {"content": prompt, "add_special": True})["tokens"]

    def _ready(self):
        with suppress(OSError):
            return self.call("/health").get("status") == "ok"

    @contextmanager
    def running(self):
        env = {**os.environ, "MKL_NUM_THREADS": "1"}
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(self._command, stdout=log, stderr=log, env=env) as server,
        ):
            try:
                while not self._ready():
                    if server.poll() is not None:
                        log.seek(0)
                        sys.exit(
                            f"llama-server did not start:\n{log.read()[-2000:].decode(errors='replace')}"
                        )
                    time.sleep(0.1)
                yield
            finally:
                server.terminate()


def make_project(path):
    draw = random.Random(0)
    for n in range(10):
        Path(path, f"part{n}.py").write_text(
            f"def total_{n}(orders, limit={draw.randrange(10, 99)}):\n"
            f"    kept = [order for order in orders if order.size < limit]\n"
            f"    return sum(order.price for order in kept) * {draw.randrange(2, 9)}\n"
        )


def agent(turns):
    return review.options(text_mode=True, max_turns=turns)


def commits(scope, kind):
    return [commit for commit in scope.log() if commit.event.kind == kind]


def prompt(scope, turn):
    """The messages of the request that followed `turn` turns."""
    messages = scope.messages()
    return messages[: [n for n, message in enumerate(messages) if message.role == "assistant"][turn]]


async def branch_out(root, llama, step, count):
    """Fork `count` times after a step. Gives the seconds taken, and each first request's token counts."""

    async def one_turn(note):
        fork = await root.fork(commits(root, "shell.outcome")[step - 1])
        await fork.inject(note)
        with suppress(sp.LimitExceeded):
            await fork.resume(agent(step + 1))
        return fork

    start = time.perf_counter()
    forks = await asyncio.gather(*(one_turn(f"{count}. {note}") for note in NOTES[:count]))
    seconds = time.perf_counter() - start
    parent, rows = llama.tokens(prompt(root, step)), []
    for fork in forks:
        usage, own = commits(fork, "model.outcome")[step].usage, llama.tokens(prompt(fork, step))
        if usage.input_tokens != len(own):
            sys.exit(f"The server counted {usage.input_tokens} prompt tokens, but the prompt has {len(own)}.")
        shared = next(n for n, (one, two) in enumerate(zip(parent, own, strict=False)) if one != two)
        rows.append((usage.input_tokens, shared, usage.cached_tokens))
        await fork.discard()
    return seconds, rows


async def measure(llama, provider, steps, branches):
    with tempfile.TemporaryDirectory() as project:
        make_project(project)
        async with sp.open(project, model=f"{provider}:local", store=Path(project, ".shepherd")) as root:
            with llama.running():
                with suppress(sp.LimitExceeded):
                    await root.run(agent(max(steps) + 1))
                if len(commits(root, "shell.outcome")) <= max(steps):
                    sys.exit("The agent stopped early: this llama-server ignores --grammar.")
                # A slot holds one sequence, and going back drops its tail. So the latest step comes first.
                warm = {
                    (step, count): await branch_out(root, llama, step, count)
                    for step in sorted(steps, reverse=True)
                    for count in branches
                }
            cold = {}
            for step in steps:
                with llama.running():
                    cold[step] = await branch_out(root, llama, step, 1)
            with llama.running():
                family = await branch_out(root, llama, min(steps), max(branches))
    return warm, cold, family


def report(warm, cold, family):
    print(
        "| Step | Branches | Prompt tokens | Shared prefix cached | Prompt cached | Time | One cold branch |"
    )
    print("|---|---|---|---|---|---|---|")
    met = True
    for (step, count), (seconds, rows) in sorted(warm.items()):
        of_shared = min(min(cached / shared, 1) for _, shared, cached in rows)
        of_all = min(cached / total for total, _, cached in rows)
        met &= of_shared >= SHARED_TARGET and of_all > TOTAL_TARGET
        print(
            f"| {step} | {count} | {max(rows)[0]:,} | {of_shared:.1%} | {of_all:.1%} "
            f"| {seconds:.1f} s | {cold[step][0]:.1f} s |"
        )
    seconds, rows = family
    print(f"\n{len(rows)} cold siblings at step {min(cold)}: {seconds:.1f} s, cached tokens", end=" ")
    print(", ".join(f"{cached:,} of {total:,}" for total, _, cached in sorted(rows, key=lambda row: row[2])))
    print(f"Shares are the worst branch's. Targets: {SHARED_TARGET:.0%} and over {TOTAL_TARGET:.0%}.")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--llama-server", default="llama-server", help="the program")
    parser.add_argument("--provider", default="openai", choices=["openai", "openai-responses", "anthropic"])
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 25, 50])
    parser.add_argument("--branches", type=int, nargs="+", default=[1, 2, 4], choices=[1, 2, 3, 4])
    parser.add_argument("--slots", type=int, default=1, help="llama-server's --parallel")
    given = parser.parse_args()
    if not shutil.which(given.llama_server):
        parser.error(f"{given.llama_server} was not found. Install llama.cpp, or give --llama-server.")
    if min(given.steps) < 1:
        parser.error("Steps count from 1.")
    llama = Llama(given.llama_server, given.model, given.slots)
    url = f"http://127.0.0.1:{llama.port}"
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url, no_proxy="127.0.0.1")
    os.environ.update(OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none")
    sys.exit(0 if report(*asyncio.run(measure(llama, given.provider, given.steps, given.branches))) else 1)


if __name__ == "__main__":
    main()
