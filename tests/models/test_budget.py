"""A budget covers a scope and all its forks."""

import asyncio
import re

import pytest
from model_server import Answer, fault
from models.support import bash, complete, question, work

import shepherd as sp


@pytest.fixture
def provider():
    return "openai"


async def test_concurrent_forks_share_one_limit_on_calls(scope, server):
    server.script = lambda body: bash("true")
    earlier = await (await scope.fork()).fork()
    with scope.budget(calls=7) as budget:
        family = [scope, earlier, await scope.fork(), await earlier.fork()]
        results = await asyncio.gather(*(each.run(work) for each in family), return_exceptions=True)
    assert all(isinstance(result, sp.LimitExceeded) for result in results)
    assert len(server.requests) == budget.spent.calls == 7


async def test_a_budget_covers_neither_parent_nor_sibling_and_ends_with_its_block(scope, server):
    server.script = ["Because."]
    child, sibling = await scope.fork(), await scope.fork()
    with child.budget(calls=0):
        assert await scope.run(question) == await sibling.run(question) == "Because."
        with pytest.raises(sp.LimitExceeded, match="budget of 0 calls"):
            await child.run(question)
    assert await child.resume() == "Because."


async def test_tokens_run_out_and_replayed_calls_are_free(scope, server):
    server.script = [bash("true"), bash("true"), "Done."]
    with scope.budget(tokens=200), pytest.raises(sp.LimitExceeded, match=r"200 tokens is used up \(220\)"):
        await scope.run(work)
    with scope.budget(tokens=200) as budget:
        assert await scope.resume() == "Done."
    assert budget.spent.total_tokens == 110


async def test_dollars_run_out_under_the_tightest_of_nested_budgets(scope, server):
    server.script = lambda body: Answer(bash("true"), input=4000, output=0)  # One cent.
    with scope.budget(cost=0.025) as outer:
        fork = await scope.fork(model="openai:gpt-4o")
        with fork.budget(cost=1) as inner, pytest.raises(sp.LimitExceeded, match=r"0\.025 dollars"):
            await fork.run(work)
    assert outer.spent.cost == inner.spent.cost == pytest.approx(0.03)


async def test_dollars_cannot_limit_a_model_without_a_price(scope, server):
    server.script = lambda body: bash("true")
    with scope.budget(cost=1), pytest.raises(sp.LimitExceeded, match="openai:test has no known price"):
        await scope.run(work)
    assert len(server.requests) == 1


async def test_the_price_that_the_error_asks_for_lets_the_run_go_on(scope, server, models_file):
    server.script = [bash("true"), Answer("Done.", input=3_000_000, cached=1_000_000, output=1_000_000)]
    with scope.budget(cost=1), pytest.raises(sp.LimitExceeded, match=r"models\.toml") as raised:
        await scope.run(work)
    models_file("\n".join(re.search(r"(\[.+\]), write (price = .+})", raised.value.hint).groups()))
    with scope.budget(cost=1) as budget:
        assert await scope.resume() == "Done."
    assert budget.spent.cost == pytest.approx(3 * 1 + 5)


async def test_the_cost_that_a_server_reports_counts_unless_the_user_gives_a_price(server, models_file):
    server.script = [Answer("Done.", input=3_000_000, cached=1_000_000, output=0, usage={"cost": 0.25})]
    assert (await complete("openai:gpt-4o")).usage.cost == 0.25
    models_file("[openai]\nprice = { input = 1, output = 1, cached = 0 }")
    assert (await complete("openai:gpt-4o")).usage.cost == 2


async def test_a_failed_call_is_free(scope, server):
    server.script = [fault(401)]
    with scope.budget(calls=1):
        with pytest.raises(sp.ModelError):
            await scope.run(question)
        server.script = ["Because."]
        assert await scope.resume() == "Because."


async def test_a_meta_agents_forks_are_covered(scope, server):
    @sp.task
    async def many(worker: sp.Task) -> None:
        for _ in range(5):
            await (await sp.current().fork()).run(worker)

    server.script = ["Because."]
    with scope.budget(calls=3), pytest.raises(sp.LimitExceeded):
        await scope.run(many, question)
    assert len(server.requests) == 3
    await scope.resume()
    assert len(server.requests) == 5


async def test_a_budget_needs_a_sound_limit(root):
    for limits in ({}, {"cost": -1}, {"tokens": "many"}, {"cost": float("nan")}):
        with pytest.raises(sp.InvalidValue, match="needs a limit"):
            root.budget(**limits)
