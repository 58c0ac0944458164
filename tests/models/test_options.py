"""`effort` and `extra`, and taking an option off."""

import pytest
from helpers import cli
from model_server import fault
from models.support import bash, commits, complete, in_turn, question, work

import shepherd as sp

ADAPTIVE = {"thinking": {"type": "adaptive"}}


@pytest.fixture
def provider():
    return "openai"


@pytest.mark.parametrize(
    ("model", "effort", "fields"),
    [
        ("openai:test", "high", {"reasoning_effort": "high"}),
        ("openai-responses:test", "none", {"reasoning": {"effort": "none"}}),
        ("anthropic:claude-opus-4-8", "max", {"output_config": {"effort": "max"}, **ADAPTIVE}),
        ("bedrock:anthropic.claude-opus-4-5-v1:0", "low", {"output_config": {"effort": "low"}}),
        ("bedrock:anthropic.claude-opus-5", "none", {"thinking": {"type": "disabled"}}),
        ("openrouter:test", "low", {"reasoning": {"effort": "low"}}),
        ("deepseek:test", "high", {"reasoning_effort": "high", "thinking": {"type": "enabled"}}),
    ],
)
async def test_effort_goes_in_the_providers_own_field(server, reach, model, effort, fields):
    server.script = ["Done."]
    await complete(reach(model))
    await complete(model, effort=effort)
    assert server.requests[1] == {**server.requests[0], **fields}


async def test_extra_is_merged_into_the_request_and_null_removes_a_field(server):
    server.script = ["Done."]
    extra = {"reasoning": {"summary": "auto"}, "include": None, "store": True}
    await complete("openai-responses:test", effort="low", extra=extra)
    (body,) = server.requests
    assert (body["reasoning"], body["store"], "include" in body) == (
        {"effort": "low", "summary": "auto"},
        True,
        False,
    )


@pytest.mark.parametrize(("marker", "count"), [({"ttl": "1h"}, 3), (None, 0)])
async def test_extra_sets_every_cache_marker(project, server, marker, count):
    server.script = [bash("true"), "Done."]
    async with sp.open(project, model="anthropic:test", extra={"cache_control": marker}) as root:
        await root.run(work)
    sent = str(server.requests[1])
    assert sent.count("cache_control") == sent.count("{'type': 'ephemeral', 'ttl': '1h'}") == count


async def test_a_field_that_the_user_asked_for_is_never_dropped(server):
    with pytest.raises(sp.ModelError, match="temperature: Extra inputs are not permitted"):
        await complete("anthropic:test", extra={"temperature": 0})
    with pytest.raises(sp.ModelError, match="'temperature' is not supported"):
        await complete("openai:gpt-6-luna", extra={"temperature": 0})


async def test_a_scopes_options_pass_to_forks_yield_to_a_tasks_and_stay_with_the_branch(project, server):
    @sp.task
    async def meta() -> None:
        await (await sp.current().fork(effort="max")).run(question)

    server.script = ["Because."]
    async with sp.open(project, branch="b", model="openai:test", effort="low", extra={"user": "me"}) as root:
        await (await root.fork()).run(question)
        await (await root.fork(effort="high", name="hard")).run(question)
        await root.run(question.options(effort="medium"))
        await root.run(meta)
    for branch in ("b", "hard"):
        async with sp.open(project, branch=branch) as again:
            await again.run(question)
    efforts = ["low", "high", "medium", "max", "low", "high"]
    assert [(body["reasoning_effort"], body["user"]) for body in server.requests] == [
        (each, "me") for each in efforts
    ]


@sp.task(temperature=0.5, seed=1)
async def warm() -> str:
    """Work."""


async def test_an_emitted_call_takes_the_options_that_it_does_not_set_itself(project, server):
    @sp.task(temperature=0.5, seed=1, max_turns=5)
    async def emitting() -> None:
        intent = sp.events.ModelIntent(messages=(sp.Message("user", "Why?"),), settings={"temperature": 0})
        await sp.current().emit(intent)

    in_turn(server, fault(400), "Because.")
    async with sp.open(project, model="openai:test", effort="low") as root:
        with pytest.raises(sp.ModelError):
            await root.run(emitting)
        await root.resume(emitting.options(seed=2))
        assert commits(root, "model.intent")[0].event.settings == {
            "effort": "low",
            "seed": 1,
            "temperature": 0,
        }
    sent = [(body["reasoning_effort"], body["seed"], body["temperature"]) for body in server.requests]
    assert sent == [("low", 1, 0), ("low", 2, 0)]


async def test_an_option_that_a_resume_took_off_stays_off(project, server):
    in_turn(server, fault(400), bash("true"), fault(400), "Done.")
    async with sp.open(project, branch="b", model="openai:test", effort="low") as root:
        with pytest.raises(sp.ModelError):
            await root.run(warm.options(extra={"user": "me"}, max_turns=1))
        with pytest.raises(sp.ModelError):
            await root.resume(warm.options(temperature=None, effort=None, extra=None, max_turns=None))
    async with sp.open(project, branch="b") as root:
        assert await root.resume() == "Done."
    names = {"temperature", "seed", "reasoning_effort", "user"}
    assert [body.keys() & names for body in server.requests] == [names, {"seed"}, {"seed"}, {"seed"}]


async def test_none_changes_nothing_outside_a_resume(scope, server):
    server.script = ["Done."]
    await scope.run(warm.options(temperature=None))
    assert server.requests[0]["temperature"] == 0.5


@pytest.mark.parametrize(
    "bad",
    [
        {"effort": ""},
        {"effort": 3},
        {"extra": "{}"},
        {"extra": {"a": float("nan")}},
        {"extra": {1: 2}},
        {"extra": {"model": "x"}},
    ],
)
async def test_a_bad_value_is_refused(root, bad):
    with pytest.raises(sp.InvalidValue, match=f"The option {next(iter(bad))} cannot"):
        work.options(**bad)
    with pytest.raises(sp.InvalidValue):
        await root.fork(**bad)


def test_bad_flags_are_refused(project):
    cli(project, "new", "b")
    for flags, says in [
        (("--extra", "{a: 1}"), "is not JSON"),
        (("--extra", "[]"), "is not a JSON object"),
        (("--unset", "heat"), "There is no option heat"),
        (("--unset", "max-turns", "--max-turns", "1"), "both set and taken off"),
    ]:
        assert says in cli(project, "resume", "b", *flags, status=2 if flags[0] == "--extra" else 1).stderr
