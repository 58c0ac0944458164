"""The tasks and the model of the runs in trace/format2/runs.db.xz, which release 0.1.0 recorded.

The store pins the name of this module and the source of each task and tool, so do not edit them.
Every reply and tool result is a text of its own, and every command appends to a file. That shows what ran twice.
"""

import asyncio

import shepherd as sp
from shepherd.meta import supervise

call = sp.ScriptedModel.call

performed = []
"""The result of each tool call, and the text of each model reply, that this process has really produced."""


def perform(result):
    performed.append(result)
    return result


async def mark(name):
    return (await sp.sh(f"echo {name} | tee -a {name}.log")).stdout.strip()


@sp.tool(tier="pure")
async def look_up(word: str) -> str:
    """Look a word up."""
    return perform(f"looked up {word}")


@sp.tool(tier="reversible")
async def touch_up(word: str) -> str:
    return perform(f"touched up {word}")


@sp.tool(compensate=lambda seat: perform(f"released {seat}"))
async def reserve(seat: str) -> str:
    return perform(f"reserved {seat}")


@sp.tool
async def send(text: str) -> str:
    return perform(f"sent {text}")


@sp.tool(tier="pure")
async def hang() -> str:
    await asyncio.Event().wait()


@sp.task
async def tiers() -> list[str]:
    return [await look_up("a"), await touch_up("b"), await reserve("12A"), await send("mail")]


@sp.task
async def pair(name: str) -> list[str]:
    return await asyncio.gather(mark(name), look_up(name))


@sp.task
async def concurrent() -> list:
    results = await asyncio.gather(mark("g1"), pair("g2"), sp.ask("ASK gather"))
    async with asyncio.TaskGroup() as group:
        members = [group.create_task(mark("t1")), group.create_task(touch_up("t2"))]
    await asyncio.sleep(0.01)
    # A resumed body that saw another time or number would ask for another command.
    await sp.sh(f": {sp.now().timestamp()} {sp.random().random()}")
    return [*results, *(member.result() for member in members)]


@sp.task
async def completing() -> list[str]:
    order = [await each for each in asyncio.as_completed([mark("c1"), look_up("c2"), mark("c3")])]
    await sp.sh(f": {' '.join(order)}")
    return sorted(order)


@sp.task
async def waiting() -> list:
    command = "echo again >> again.log; wc -l < again.log"
    results = [(await asyncio.wait_for(sp.sh(command), 60)).stdout, (await sp.sh(command)).stdout]
    results.append(await asyncio.wait_for(mark("w1"), 60))
    results += await asyncio.gather(mark("w2"), look_up("w3"))
    results.append(await asyncio.wait_for(pair("w4"), 60))
    return results


@sp.task
async def timeouts() -> list[str]:
    results = []
    try:
        await asyncio.wait_for(hang(), 0.1)
    except TimeoutError:
        results.append(await mark("late1"))
    try:
        async with asyncio.timeout(0.1):
            await sp.sh("sleep 600")
    except TimeoutError:
        results.append(await mark("late2"))
    async with asyncio.timeout(60):
        results += await asyncio.gather(mark("prompt1"), look_up("prompt2"))
    return results


@sp.task
async def returns_none() -> None:
    """NONE: release 0.1.0 ran this as an agent, in spite of its body."""
    return None  # noqa: RET501


@sp.task(tools=[look_up])
async def awkward_text() -> str:
    """AWKWARD: look up a line of PHP, and read a file in Latin-1."""


@sp.task
async def worker(name: str) -> str:
    """WORKER: leave your mark."""


@sp.task
async def steer(helper: sp.Task) -> list:
    here = sp.current()
    kept, dropped = await here.fork(), await here.fork()
    commits, seen = kept.watch(), []

    async def watch():
        async for commit in commits:
            seen.append(commit.event.kind)
            if commit.event.kind == "task.end":
                return

    await kept.inject("A note.")
    said, _, other = await asyncio.gather(kept.run(helper, "kept"), watch(), dropped.run(pair, "dropped"))
    changed = (await kept.diff()).paths
    await dropped.emit(reserve("14C"))
    await dropped.discard()
    await here.merge(kept)
    return [said, other, changed, seen.count("shell.outcome"), (await here.read("kept.log")).decode()]


@sp.task
async def manager(helper: sp.Task) -> str:
    """MANAGER: have the helper leave its mark."""


LOADED = """
import asyncio
import shepherd as sp

@sp.task
async def mark(name: str) -> str:
    return (await sp.sh(f"echo {name} | tee -a {name}.log")).stdout.strip()

@sp.task
async def main() -> list[str]:
    return await asyncio.gather(mark("l1"), mark("l2"), sp.ask("ASK loaded"))
"""

PLANS = {
    "ASK": [],
    "NONE": [call("bash", command="echo none >> none.log"), call("finish", result=None)],
    "AWKWARD": [
        call("look_up", word='$handle = fopen("a", "r");'),
        call("read_file", path="latin1.txt"),
        call("bash", command="cat latin1.txt | tee -a awkward.log"),
        call("look_up", word="plain"),
    ],
    "MANAGER": [
        call("fork"),
        call("start", task="helper", scope="fork1", arguments={"name": "managed"}),
        call("wait", scope="fork1"),
        call("read", scope="fork1"),
        call("merge", scope="fork1"),
    ],
    "WRAPPED": [call("bash", command=f"echo {word} | tee -a wrapped.log") for word in ("one", "two")],
}


def script(request):
    said = "\n".join(message.content for message in request.messages if message.role == "user")
    if "WORKER" in said and "MANAGER" not in said:
        title = said.split("<name>\n")[1].split("\n")[0]
        command = f"echo {title} >> {title}.log"
        if title in ("ann", "bob"):  # These two conflict, until one is handed the work of the other.
            command += f"; sed -i '1s/$/ {title}/' README"
            title += " after a handoff" if "other agents' work" in said else ""
        plan = [call("bash", command=command)]
    else:
        title = next(word for word in PLANS if word in said)
        title, plan = said if title == "ASK" else title, PLANS[title]
    if request.turn < len(plan):
        return [perform(f"{title}, turn {request.turn}"), plan[request.turn]]
    return perform(f"{title} is done")


def supervised(scope, *names):
    workers = {name: worker.bind(name) for name in names}
    return supervise(scope, workers, check="test -e README", policy="rules")


MODEL = sp.ScriptedModel(script)

RUNS = {
    "tiers": lambda scope: scope.run(tiers),
    "concurrent": lambda scope: scope.run(concurrent),
    "completing": lambda scope: scope.run(completing),
    "waiting": lambda scope: scope.run(waiting),
    "timeouts": lambda scope: scope.run(timeouts),
    "returns-none": lambda scope: scope.run(returns_none),
    "awkward-text": lambda scope: scope.run(awkward_text),
    "steer": lambda scope: scope.run(steer, worker),
    "manager": lambda scope: scope.run(manager, worker),
    "loaded": lambda scope: scope.run(sp.load_task(LOADED, "main")),
    "wrapped": lambda scope: scope.run(sp.wrap("PROMPT=Work. python3 -S plain.py openai"), "WRAPPED"),
    "supervisor": lambda scope: supervised(scope, "cat", "dan"),
    "handoff": lambda scope: supervised(scope, "ann", "bob"),
}
"""How the run on each branch was started."""
