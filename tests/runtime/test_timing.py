"""Neither a body's own delays nor a slow host change what a replay does."""

import asyncio
import gc
import logging
import time

import openai
import pytest

import shepherd as sp

performed = []


@sp.tool(tier="reversible")
async def note(name: str) -> str:
    """Count as done."""
    performed.append(name)
    return name


@pytest.fixture(autouse=True)
def nothing_performed():
    performed.clear()


async def yields(count):
    for _ in range(count):
        await asyncio.sleep(0)


REACTIONS = {
    "thread": lambda: asyncio.to_thread(time.sleep, 0.02),
    "sleep": lambda: asyncio.sleep(0.02),
    "yields": lambda: yields(4000),
}


async def run_again(root):
    """The results of resuming just before the end, and of replaying."""
    resumed = await (await root.fork(root.log()[-2])).resume()
    replayed = await root.replay()
    assert replayed.diverged_at is None
    return resumed, replayed.result


@pytest.mark.parametrize("reaction", REACTIONS)
async def test_a_slow_reaction_is_not_overtaken_by_the_next_recorded_outcome(root, reaction):
    first_is_done = asyncio.Event()

    @sp.tool(tier="reversible")
    async def slow() -> None:
        """End after the other part."""
        await first_is_done.wait()

    @sp.task
    async def race() -> list[str]:
        order = []

        async def quick():
            await note("a")
            await REACTIONS[reaction]()
            order.append("a")
            first_is_done.set()

        async def late():
            await slow()
            order.append("b")

        await asyncio.gather(quick(), late())
        return order

    assert await root.run(race) == ["a", "b"]
    assert await run_again(root) == (["a", "b"], ["a", "b"])


async def test_sleeps_after_the_last_effect_end_in_their_recorded_order(root):
    seconds = {"a": 0.01, "b": 0.1}

    @sp.task
    async def race() -> list[str]:
        order = []

        async def part(name):
            await asyncio.sleep(seconds[name])
            order.append(name)

        await note("only")
        await asyncio.gather(part("a"), part("b"))
        return order

    recorded = await root.run(race)
    seconds.update(a=0.1, b=0.01)
    assert await run_again(root) == (recorded, recorded)


@pytest.mark.parametrize("wait", [asyncio.sleep, lambda seconds: asyncio.to_thread(time.sleep, seconds)])
async def test_a_slower_host_neither_diverges_nor_stalls(root, wait, monkeypatch, caplog):
    delay = 0

    @sp.task
    async def both() -> list[str]:
        async def late():
            if delay:
                await wait(delay)
            return await note("a")

        return await asyncio.gather(late(), note("b"))

    await root.run(both)
    delay = 0.5
    monkeypatch.setenv("SHEPHERD_REPLAY_TIMEOUT", "0.01")
    with caplog.at_level(logging.DEBUG, "shepherd.engine"):
        assert await run_again(root) == (["a", "b"], ["a", "b"])
    assert performed == ["a", "b"]
    assert "Waiting for the body to ask for step 2" in caplog.text


async def test_a_wait_that_runs_out_is_an_error_of_its_own_and_nothing_runs_again(root, monkeypatch):
    gate = asyncio.Event()

    @sp.task
    async def both() -> list[str]:
        async def late():
            await gate.wait()
            return await note("a")

        return await asyncio.gather(late(), note("b"))

    gate.set()
    await root.run(both)
    gate.clear()
    monkeypatch.setenv("SHEPHERD_REPLAY_TIMEOUT", "0.05")
    fork = await root.fork(root.log()[-2])
    for again in (fork.resume, root.replay):
        with pytest.raises(sp.ReplayStalled, match="has not asked for step 2") as raised:
            await again()
        assert "SHEPHERD_REPLAY_TIMEOUT" in raised.value.hint and raised.value.hint not in raised.value.cause
    gate.set()
    assert await fork.resume() == ["a", "b"] and performed == ["a", "b"]


async def test_a_timeout_that_did_not_fire_does_not_fire_on_a_slower_host(root):
    delay = 0

    @sp.task
    async def limited() -> str:
        async with asyncio.timeout(0.5):
            await asyncio.to_thread(time.sleep, delay)
            return await note("a")

    await root.run(limited)
    delay = 0.6
    assert await run_again(root) == ("a", "a") and performed == ["a"]


async def runs_out():
    try:
        async with asyncio.timeout(0.2):
            await sp.sleep(60)
    except TimeoutError:
        return "ran out"


async def test_the_timers_of_a_scope_that_a_body_closes_are_not_taken_for_its_own(root):
    @sp.task
    async def closing() -> str:
        child = await sp.current().fork()
        await child.sh("true")
        await child.close()
        return await runs_out()

    assert await root.run(closing) == "ran out"
    assert await run_again(root) == ("ran out", "ran out")


async def open_stream():
    async def stream():
        yield

    await anext(opened := stream())
    return opened


async def open_client():
    return openai.AsyncOpenAI(api_key="none")


@pytest.mark.parametrize("make", [open_stream, open_client])
async def test_garbage_that_is_collected_in_a_body_is_no_part_of_it(root, make):
    """Each is closed in a new task, which is started from whichever code the collector has interrupted."""

    @sp.task
    async def collecting() -> str:
        cycles.clear()
        gc.collect()
        await yields(1)
        return await asyncio.create_task(runs_out())

    cycles = [[await make()]]
    cycles[0].append(cycles[0])
    assert await root.run(collecting) == "ran out"
    assert await run_again(root) == ("ran out", "ran out")


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("change", ["reversed", "one more"])
async def test_a_timeout_is_found_again_in_a_task_that_has_another_number(root, change, is_nested):
    """`as_completed` starts its coroutines in the order of a set, and a library may start a task of its own."""
    is_changed = False

    async def limited(sleep, limit):
        try:
            async with asyncio.timeout(limit):
                await (asyncio.gather(sp.sleep(sleep)) if is_nested else sp.sleep(sleep))
                await asyncio.sleep(0.01)
        except TimeoutError:
            return await note(f"out after {limit}")
        return await note("in time")

    @sp.task
    async def racing() -> list[str]:
        parts = [limited(60, 0.1), limited(0.15, 60), limited(61, 0.2)]
        if is_changed and change == "reversed":
            parts.reverse()
        elif is_changed:
            await asyncio.create_task(yields(1))
        return sorted(await asyncio.gather(*parts))

    expected = ["in time", "out after 0.1", "out after 0.2"]
    assert await root.run(racing) == expected
    is_changed = True
    assert await run_again(root) == (expected, expected)


async def test_a_generator_that_a_body_drops_is_closed_as_part_of_it(root):
    @sp.task
    async def dropping() -> None:
        async def stream():
            try:
                yield
            finally:
                await note("closed")
                is_closed.set()

        is_closed = asyncio.Event()
        await anext(stream())
        await is_closed.wait()

    await root.run(dropping)
    assert await run_again(root) == (None, None) and performed == ["closed"]


async def test_a_recorded_sleep_is_not_slept_again(root, monkeypatch):
    @sp.task
    async def nap() -> str:
        await sp.sleep(0.05)
        return await note("awake")

    await root.run(nap)
    start, end = root.log()[2:4]
    assert (start.event.kind, start.event.seconds) == ("sleep.intent", 0.05) and end.time - start.time > 0.045
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(seconds))
    assert await run_again(root) == ("awake", "awake") and not any(slept)


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "1", None])
async def test_a_sleep_needs_a_length(root, seconds):
    @sp.task
    async def nap() -> None:
        await sp.sleep(seconds)

    with pytest.raises(sp.InvalidValue, match="Cannot sleep"):
        await root.run(nap)


@sp.task
async def leaves_a_timeout_due() -> None:
    async def stray():
        async with asyncio.timeout(0.001):
            await sp.sleep(60)

    left = asyncio.create_task(stray())
    await yields(1)
    time.sleep(0.002)
    await yields(3)
    assert not left.done()


async def test_a_timeout_that_is_due_when_the_run_ends_is_not_fired_after_its_block(root):
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
    await root.run(leaves_a_timeout_due)
    await yields(10)
    assert errors == []
