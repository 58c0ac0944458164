"""Breakpoints, cache keys, and the first sibling going ahead of the rest."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager

import pytest
from model_server import Answer, fault
from models.support import bash, commits, turns, work

import shepherd as sp
from shepherd.models.caching import Warmup

LONG = "A goal long enough to be cached. " * 100


async def siblings(scope, at, count):
    forks = [await scope.fork(at) for _ in range(count)]
    for number, fork in enumerate(forks):
        await fork.inject(f"Note {number}.")
    return forks


@pytest.mark.parametrize(
    "model",
    ["anthropic:test", "openai:gpt-5.6", "openai-responses:gpt-6", "openai:anthropic/claude-sonnet-5.6"],
)
async def test_breakpoints_mark_the_system_text_the_last_request_the_fork_point_and_the_end(
    project, server, model
):
    server.script = [bash("echo one"), bash("echo two"), bash("echo three"), "Done."]
    async with sp.open(project, model=model) as root:
        await root.run(work.options(system="Be brief."))
        (fork,) = await siblings(root, commits(root, "shell.outcome")[2], 1)
        await fork.resume()
    body = server.requests[-1]
    texts = [json.dumps(item) for item in (*body.get("system", ()), *turns(body))]
    marked = [text for text in texts if "cache_control" in text or "prompt_cache_breakpoint" in text]
    assert len(marked) == 4
    for text, word in zip(marked, ['"Be brief."', '"two"', '"three"', '"Note 0."'], strict=True):
        assert word in text


@pytest.mark.parametrize("name", ["gpt-5.5", "gpt-4o", "gpt-35-turbo", "gpt-oss-120b", "llama"])
async def test_other_models_are_sent_no_breakpoints(project, server, name):
    server.script = ["Done."]
    async with sp.open(project, model=f"openai:{name}") as root:
        await root.run(work)
    assert all(isinstance(message["content"], str) for message in server.requests[0]["messages"])


@pytest.mark.parametrize("provider", ["openai", "openai-responses"])
async def test_a_family_has_one_cache_key_from_its_first_request(scope, server):
    @sp.task
    async def count(what: str) -> int:
        return await sp.ask(what, int)

    server.script = ["Many.", "3"]
    await scope.run(count, "Sheep?")
    await scope.run(count, "Goats?")
    server.script = ["Done."]
    await scope.run(work)
    for fork in await siblings(scope, commits(scope, "task.start")[-1], 2):
        await fork.resume()
    keys = [body["prompt_cache_key"] for body in server.requests]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 2, 4, 4, 4]


async def test_siblings_wait_until_the_first_reply_begins_and_no_longer(scope, server, monkeypatch):
    server.script = [bash("ls"), "Done."]
    await scope.run(work, LONG)
    forks = await siblings(scope, commits(scope, "shell.outcome")[0], 4)
    server.requests.clear()
    together, all_arrived = threading.Barrier(4, timeout=60), threading.Event()
    arrived, let_through, seen, turn = [], [], [], Warmup.turn

    @asynccontextmanager
    async def counted_turn(warmup, request):
        arrived.append(request)
        if len(arrived) == 4:  # The event is set once this request too has been held back or let through.
            asyncio.get_running_loop().call_soon(all_arrived.set)
        async with turn(warmup, request) as begin:
            let_through.append(request)
            yield begin

    def script(body):
        if all_arrived.wait(60) and not seen:
            seen.append((len(let_through), len(server.requests)))
        return Answer("Done.", midway=together.wait)

    monkeypatch.setattr(Warmup, "turn", counted_turn)
    server.script = script
    assert await asyncio.gather(*(fork.resume() for fork in forks)) == ["Done."] * 4
    assert seen == [(1, 1)]
    assert len(server.requests) == 4


@pytest.mark.parametrize("provider", ["openai"])
async def test_siblings_go_on_when_the_first_fails(scope, server):
    server.script = lambda body: fault(400) if len(server.requests) == 1 else "Done."
    forks = [await scope.fork() for _ in range(3)]
    results = await asyncio.gather(*(fork.run(work, LONG) for fork in forks), return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["ModelError", "str", "str"]


@pytest.mark.parametrize("provider", ["openai"])
async def test_unrelated_conversations_do_not_wait_for_each_other(scope, server):
    together = threading.Barrier(2, timeout=60)
    server.script = lambda body: str(together.wait())
    forks = [await scope.fork() for _ in range(2)]
    results = await asyncio.gather(*(fork.run(work, f"{LONG}{n}") for n, fork in enumerate(forks)))
    assert sorted(results) == ["0", "1"]
