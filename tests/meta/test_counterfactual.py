"""With a deterministic model, replaying an edit gives what running it in full gives, and pays only for what changed."""

import hashlib
import random
from collections import Counter

import pytest
from helpers import cli

import shepherd as sp

HEAD = """
import asyncio
import shepherd as sp

@sp.tool(tier="pure")
async def reverse(text: str) -> str:
    return text[::-1]

@sp.task
async def stage(word: str, text: str) -> str:
    return await sp.ask(word + await sp.ask(f"{word} {text}"))

@sp.task
async def flow(start: str) -> list[str]:
    a = b = c = start
"""
STEPS = [
    '{x} = await sp.ask(f"{w} {{{y}}}")',
    '{x} = await sp.ask(f"{{{y}}}", temperature={n})',
    '{x} = await sp.ask({y}, examples=[("{w}", "{n}")])',
    '{x} = await stage("{w}", {y})',
    '{x}, {y} = await asyncio.gather(sp.ask("{w}" + {x}), stage("{w}", {y}))',
    '{x} = await reverse({y} + "{w}")',
    'await sp.sh(f"echo {{{y}}} >> {w}")',
    'await sp.current().write("{w}", {y})',
    '{x} = (await sp.sh("cat {w} *.n 2>/dev/null | cksum; echo $V")).stdout.split("\\n")[0][:6]',
    'await sp.sh(f"export V={{{y}[:3]}}; rm -f {w}; echo $V > {n}.n")',
    'if {y} > "8":\n        {x} = await sp.ask("{w}")',
    'for _ in range({n}):\n        {x} = await sp.ask({x} + "{w}")',
]


def step(draw):
    x, y = draw.sample("abc", 2)
    return draw.choice(STEPS).format(x=x, y=y, w=draw.choice(["red", "blue", "green"]), n=draw.randint(1, 3))


def edited(draw, steps):
    steps, at = list(steps), draw.randrange(len(steps))
    match draw.randrange(4):
        case 0:
            steps[at] = step(draw)
        case 1:
            steps.insert(at, step(draw))
        case 2:
            del steps[at]
        case 3:
            steps.insert(draw.randrange(len(steps)), steps.pop(at))
    return steps


def workflow(steps, sandboxed):
    source = HEAD + "".join(f"    {each}\n" for each in steps) + "    return [a, b, c]\n"
    if sandboxed:
        return sp.load_task(source, "flow")
    exec(source, names := {"__name__": __name__})
    return names["flow"]


@pytest.mark.parametrize(("seed", "workflows", "sandboxed"), [(0, 12, False), (1, 12, False), (2, 1, True)])
async def test_a_replayed_edit_is_a_full_run(project, seed, workflows, sandboxed):
    draw, asked, saved = random.Random(seed), Counter(), 0

    def reply(request):
        asked[key := repr((request.messages, request.temperature))] += 1
        return hashlib.sha256(key.encode()).hexdigest()[:8]

    async def requests(work):
        asked.clear()
        return await work, Counter(asked)

    async with sp.open(project, model=sp.ScriptedModel(reply)) as root:
        for _ in range(workflows):
            steps, parent = [step(draw) for _ in range(draw.randint(4, 8))], await root.fork()
            _, before = await requests(parent.run(workflow(steps, sandboxed), "go"))
            for _ in range(2):  # The second edit is replayed against the replay of the first.
                task = workflow(steps := edited(draw, steps), sandboxed)
                full, counterfactual = await root.fork(), await root.fork()
                result, needed = await requests(full.run(task, "go"))
                replayed, paid = await requests(counterfactual.replay(task, reuse=True, of=parent.head))
                assert replayed.scope is counterfactual
                assert (replayed.result, counterfactual.head.tree) == (result, full.head.tree), steps
                assert paid == needed - before, steps
                parent, before, saved = counterfactual, needed, saved + (needed - paid).total()
    assert saved > workflows


async def test_a_replay_of_another_run_needs_a_scope_before_it(root):
    task, parent, other = workflow(["pass"], False), await root.fork(), await root.fork()
    await parent.run(task, "go")
    await other.write("note", "mine")
    with pytest.raises(sp.ShepherdError, match="does not lie before"):
        await other.replay(task, of=parent.name)
    assert await other.read("note") == b"mine"


async def test_a_fork_without_a_file_has_no_history_of_it(root):
    fork = await root.fork(without=["src/app.py", "absent"])
    assert [commit.event.kind for commit in fork.log()] == ["import"]
    assert (await fork.sh("ls src; cat README")).stdout == "hello\n"
    assert await root.read("src/app.py")
    assert (await root.fork(without=[])).head.tree == root.head.tree
    cli(root.path, "fsck")
    with pytest.raises(sp.InvalidValue, match="cannot go without"):
        await root.fork(without=["."])
