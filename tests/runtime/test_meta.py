"""Meta-agents are tasks, so they nest, fork and resume like any other."""

import asyncio

import pytest
from helpers import call, commits, kinds

import shepherd as sp

ran = []


@sp.tool(tier="reversible")
async def count(n: int) -> None:
    ran.append(n)


@sp.task
async def guess(n: int) -> int:
    await count(n)
    await sp.sh(f"echo {n} > answer")
    return n


@sp.task
async def best_of(worker: sp.Task, n: int) -> int:
    here = sp.current()
    tries = [await here.fork() for _ in range(n)]
    results = await asyncio.gather(*(fork.run(worker, i) for i, fork in enumerate(tries)))
    for fork, result in zip(tries, results, strict=True):
        if (await fork.sh("grep -q 1 answer")).exit_code == 0:
            await here.merge(fork)
            return result
        await fork.discard()
    return -1


@sp.task
async def overseer(meta: sp.Task) -> int:
    fork = await sp.current().fork()
    result = await fork.run(meta)
    await sp.current().merge(fork)
    return result


async def test_a_meta_agent_resumes_from_every_commit_without_touching_the_original(project, root):
    assert await root.run(best_of, guess, 3) == 1
    with sp.Store(project) as store:
        before, log = store.branches(), root.log()
        for commit in log[1:]:
            ran.clear()
            fork = await root.fork(commit)
            assert await fork.resume() == 1
            assert await fork.read("answer") == b"1\n"
            runs = {c.event.at for c in commits(root, "scope.intent") if c.event.op == "run"}
            finished = sum(
                c.event.kind == "scope.outcome" and c.event.at in runs for c in log[: commit.index + 1]
            )
            assert len(ran) == 3 - finished
        assert {name: store.branches()[name] for name in before} == before


async def test_meta_agents_nest(root):
    assert await root.run(overseer, overseer.bind(best_of.bind(guess, 2))) == 1
    assert await root.read("answer") == b"1\n"
    assert (await root.replay()).diverged_at is None


async def test_an_interrupted_meta_agent_reattaches_its_worker(project):
    gate = asyncio.Event()

    @sp.tool(tier="pure")
    async def wait() -> None:
        ran.append("waiting")
        await gate.wait()

    @sp.task
    async def worker() -> int:
        await count(7)
        await wait()
        return 7

    ran.clear()
    async with sp.open(project, branch="meta") as root:
        running = asyncio.create_task(root.run(overseer, worker))
        while "waiting" not in ran:
            await asyncio.sleep(0.005)
        running.cancel()
    gate.set()
    async with sp.open(project, branch="meta") as root:
        assert await root.resume() == 7
    assert ran.count(7) == 1
    with sp.Store(project) as store:
        assert len(store.branches()) == 2


async def test_a_fork_inside_a_task_has_the_files_but_not_the_task(root):
    @sp.task
    async def forker() -> sp.Scope:
        await sp.sh("touch made")
        return await sp.current().fork()

    fork = await root.run(forker)
    assert await fork.read("made") == b""
    assert kinds(fork)[-1] == "detach"


async def test_a_docstring_meta_agent_steers_with_its_tools(project):
    @sp.task
    async def worker(word: str) -> str:
        """WORKER: write the word."""

    @sp.task
    async def manager(helper: sp.Task) -> str:
        """MANAGER: get the right word written."""

    plan = [
        call("start", task="helper", arguments={"word": "wrong"}),
        call("wait", scope="fork1"),
        call("read", scope="fork1"),
        call("fork", scope="fork1"),
        call("discard", scope="fork2"),
        call("revert", scope="fork1", step=2 + 2 + 2),
        call("inject", scope="fork1", text="Write right instead."),
        call("start", scope="fork1"),
        call("wait", scope="fork1"),
        call("merge", scope="fork1"),
        call("define_task", name="checker", instructions="CHECKER: look.", returns="string"),
        call("start", task="checker"),
        call("wait", scope="fork3"),
    ]

    def script(request):
        said = " ".join(message.content for message in request.messages if message.role == "user")
        if "MANAGER" in said:
            return plan[request.turn] if request.turn < len(plan) else request.messages[-1].content
        command = (
            "cat word" if "CHECKER" in said else f"echo {'right' if 'instead' in said else 'wrong'} > word"
        )
        return request.messages[-1].content if request.turn else call("bash", command=command)

    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        assert "right" in await root.run(manager, worker)
        results = [message for message in root.messages() if message.role == "tool"]
        assert not [message for message in results if message.is_error]
        assert "echo wrong > word" in results[2].content
        assert await root.read("word") == b"right\n"
        assert (await root.replay()).diverged_at is None


@sp.task
async def names_its_fork() -> str:
    await sp.sh("true")
    return (await sp.current().fork(name="try")).name


@sp.task
async def delegates() -> str:
    await sp.sh("true")
    return await (await sp.current().fork(name="helper")).run(names_its_fork)


async def test_a_meta_agent_that_goes_the_same_way_again_numbers_the_names_that_are_taken(root):
    assert await root.run(delegates) == "try"
    again = await (await root.fork("main@2")).resume()
    await root.revert("main@2")
    reverted = await root.resume()
    assert again.startswith("try-") and reverted.startswith("try-") and again != reverted
    with pytest.raises(sp.ShepherdError, match="The branch helper exists already"):
        await root.run(delegates)
