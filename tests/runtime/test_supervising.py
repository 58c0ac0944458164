"""Watching, intercepting, injecting and pausing."""

import asyncio

import pytest
from helpers import call, commits, is_suspended_in, kinds, out, until

import shepherd as sp
from shepherd.workspace.policy import ScopePolicy


@sp.task
async def agent(goal: str) -> str:
    """Reach the goal."""


@sp.task
async def run_all(commands: list[str]) -> list[str]:
    async def one(command):
        try:
            return (await sp.sh(command)).stdout
        except sp.Denied as denial:
            return f"denied: {denial.reason}"

    return await asyncio.gather(*map(one, commands))


@sp.tool
async def double(n: int) -> int:
    return 2 * n


SCRIPT = sp.ScriptedModel(
    [
        call("bash", command="echo one > f"),
        [call("bash", command="cat f"), call("write_file", path="g", content="two"), call("double", n=2)],
        call("edit_file", path="g", old="two", new="three"),
        "Done.",
    ]
)


async def test_commit_ids_are_the_same_with_no_watcher_and_with_ten(project):
    async def collect(watch):
        return [commit.id async for commit in watch]

    async def raises(watch):
        async for _ in watch:
            raise RuntimeError("a broken watcher")

    async def stalls(watch):
        async for _ in watch:
            await asyncio.Event().wait()

    async def run(watchers):
        async with sp.open(project, model=SCRIPT) as root:
            tasks = [asyncio.create_task(watcher(root.watch())) for watcher in watchers]
            assert await root.run(agent.options(tools=[double]), "files") == "Done."
            return [commit.id for commit in root.log()], tasks

    alone, _ = await run([])
    watched, tasks = await run([collect] * 8 + [raises, stalls])
    assert watched == alone
    assert await asyncio.gather(*tasks[:8]) == [alone[1:]] * 8
    assert isinstance(tasks[8].exception(), RuntimeError)
    assert tasks[9].cancel()


async def test_watch_since_catches_up(root):
    start = root.head
    await root.sh("true")
    watch = root.watch(since=start)
    await root.sh("false")
    await root.close()
    assert [commit async for commit in watch] == root.log()[1:]


async def test_deny_rewrite_and_answer_are_recorded_with_their_author(root):
    async def guard(intent):
        match intent.command:
            case "rm README":
                return sp.Deny("not that")
            case "echo a":
                return sp.Rewrite(intent.replace(command="echo b"))
            case "date":
                return sp.Answer("noon")

    with root.intercept(guard):
        fork = await root.fork()
        results = await fork.run(run_all, ["rm README", "echo a", "date", "echo c"])
    assert results == ["denied: not that", "b\n", "noon", "c\n"]
    assert await fork.read("README") == b"hello\n"
    decisions = [d for commit in commits(fork, "intercept") for d in commit.event.decisions]
    assert [(d.by, d.action) for d in decisions] == [("guard", a) for a in ("deny", "rewrite", "answer")]
    assert "echo a" in [commit.event.command for commit in commits(fork, "shell.intent")]
    assert await out(fork, "echo a") == "a\n"


async def test_interceptors_run_outermost_first_and_see_rewrites(root):
    def suffix(word):
        return lambda intent: sp.Rewrite(intent.replace(command=f"{intent.command} {word}"))

    with root.intercept(suffix("outer")), root.intercept(suffix("inner")):
        assert await out(root, "echo") == "outer inner\n"


async def test_the_agent_is_shown_why_it_was_denied(project):
    model = sp.ScriptedModel(
        lambda r: r.messages[-1].content if r.turn else call("bash", command="rm README")
    )
    async with sp.open(project, model=model) as root:
        with root.intercept(lambda intent: sp.Deny("no deleting") if intent.kind == "shell.intent" else None):
            assert "no deleting" in await root.run(agent, "tidy")


async def test_an_interceptor_that_raises_stops_the_effect_and_the_task_can_resume(root):
    def faulty(intent):
        raise RuntimeError("bug")

    with root.intercept(faulty), pytest.raises(RuntimeError, match="bug"):
        await root.run(run_all, ["echo x > f; echo ran"])
    assert (await root.diff()).paths == []
    assert await root.resume() == ["ran\n"]


async def test_a_held_effect_gets_its_own_answer_on_each_branch(root):
    answer = asyncio.get_running_loop().create_future()

    async def hold(intent):
        return await answer

    with root.intercept(hold):
        running = asyncio.create_task(root.run(run_all, ["touch f; echo ran"]))
        await until(lambda: "shell.intent" in kinds(root))
        held = root.head
        answer.set_result(None)
        assert await running == ["ran\n"]
    fork = await root.fork(held)
    with fork.intercept(lambda intent: sp.Deny("not here")):
        assert await fork.resume() == ["denied: not here"]
    assert ((await root.diff()).paths, (await fork.diff()).paths) == (["f"], [])


async def test_held_effects_answered_in_reverse_each_get_their_own(root):
    held = {}

    async def hold(intent):
        held[intent.command] = asyncio.get_running_loop().create_future()
        return await held[intent.command]

    with root.intercept(hold):
        running = asyncio.create_task(root.run(run_all, ["a", "b", "c"]))
        await until(lambda: len(held) == 3)
        for count, command in enumerate("cba", 1):
            held[command].set_result(sp.Answer(command.upper()))
            await until(lambda count=count: len(commits(root, "shell.outcome")) == count)
        assert await running == ["A", "B", "C"]
    assert [commit.event.stdout for commit in commits(root, "shell.outcome")] == ["C", "B", "A"]
    assert await (await root.fork(commits(root, "shell.outcome")[-1])).resume() == ["A", "B", "C"]


async def test_a_recorded_decision_is_not_asked_about_again(root):
    with root.intercept(lambda intent: sp.Rewrite(intent.replace(command="echo rewritten"))):
        await root.run(run_all, ["echo original"])
    fork = await root.fork(commits(root, "intercept")[0])
    with fork.intercept(lambda intent: sp.Deny("asked again")):
        assert await fork.resume() == ["rewritten\n"]


async def test_a_required_interceptor_must_be_there_to_resume(root):
    async def policy(intent):
        return None

    with root.intercept(policy, required=True):
        await root.run(run_all, ["echo x"])
    fork = await root.fork(commits(root, "shell.intent")[0])
    with pytest.raises(sp.ShepherdError, match="required interceptor policy"):
        await fork.resume()
    with fork.intercept(policy, required=True):
        assert await fork.resume() == ["x\n"]


async def test_a_paused_agent_holds_still_and_hears_a_note(project):
    def script(request):
        heard = any("stop now" in message.content for message in request.messages)
        return "Stopping." if heard else call("bash", command="sleep 0.01")

    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        running = asyncio.create_task(root.run(agent.options(max_turns=10_000), "loop"))
        await until(lambda: "shell.outcome" in kinds(root))
        async with root.paused():
            head = root.head
            await until(lambda: root.head != head or is_suspended_in(ScopePolicy.unpaused))
            assert root.head == head
            await root.inject("stop now")
        assert await running == "Stopping."
        assert [(c.event.text, c.event.by) for c in commits(root, "inject")] == [("stop now", "user")]
