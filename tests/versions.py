"""Records a concurrent task, or resumes and replays it, and prints what happened as JSON.

trace/test_python_versions.py runs `main` on two versions of Python.
"""

import asyncio
import json
import sys

import shepherd as sp

performed = []
"""The name of each tool call and model call that this process has really made."""


@sp.tool(tier="pure")
async def note(name: str) -> str:
    performed.append(name)
    return name


@sp.tool(tier="pure")
async def hang() -> str:
    await asyncio.Event().wait()


def reply(request):
    performed.append(name := request.messages[-1].content)
    return name


async def mark(name):
    """Gives the number of times that this command has run on the branch."""
    return int((await sp.sh(f"echo >> {name}.log; wc -l < {name}.log")).stdout)


async def chain(name):
    return [await note(name), await mark(name), await sp.ask(f"ask {name}")]


@sp.task
async def subtask(name: str) -> list:
    return await asyncio.gather(asyncio.wait_for(mark(name), 60), note(name))


@sp.task
async def wait_for() -> list:
    """`wait_for` starts a task on 3.11, and none from 3.12 on. Equal commands must each get their own outcome."""
    results = [await asyncio.wait_for(mark("same"), 60), await mark("same")]
    results.append(await asyncio.wait_for(chain("a"), 60))
    results.append(await asyncio.wait_for(subtask("b"), 60))
    return [*results, await asyncio.create_task(mark("same"))]


@sp.task
async def gather() -> list:
    first = await asyncio.gather(asyncio.wait_for(chain("a"), 60), subtask("b"))
    return [*first, *await asyncio.gather(note("c"), mark("d"))]


@sp.task
async def as_completed() -> list:
    """Each call waits for the body to have seen the one before, so the order does not depend on timing."""
    seen = {name: asyncio.Event() for name in ("first", "second", "third")}

    async def after(earlier, name):
        await note(f"before {name}")
        await seen[earlier].wait()
        return await note(name)

    calls = [after("second", "third"), asyncio.wait_for(after("first", "second"), 60), note("first")]
    order = []
    for each in asyncio.as_completed(calls):
        order.append(await each)
        seen[order[-1]].set()
    return [*order, await mark("after")]


@sp.task
async def task_group() -> list:
    async with asyncio.TaskGroup() as group:
        members = [group.create_task(chain("a"))]
        between = await asyncio.wait_for(note("b"), 60)
        members.append(group.create_task(asyncio.wait_for(mark("c"), 60)))
    return [between, *(member.result() for member in members)]


@sp.task
async def timeouts() -> list:
    results = []
    try:
        await asyncio.wait_for(hang(), 0.1)
    except TimeoutError:
        results.append(await note("wait_for ran out"))
    try:
        async with asyncio.timeout(0.1):
            await hang()
    except TimeoutError:
        results.append(await note("timeout ran out"))
    async with asyncio.timeout(60):
        return [*results, *await asyncio.gather(mark("a"), note("in time"))]


def changed_files(scope):
    return {path: scope.head.read(path).decode() for path in scope.head.diff(scope.log()[0]).paths}


def results_in(log):
    """The names, as `performed` has them, of the calls whose outcomes a log holds."""
    tools = [commit.event.result for commit in log if commit.event.kind == "tool.outcome"]
    replies = [commit.event.message.content for commit in log if commit.event.kind == "model.outcome"]
    return [name for name in tools + replies if name]


async def record(root, task):
    result = await root.run(task)
    return {"result": result, "files": changed_files(root), "performed": sorted(performed)}


async def resume(root):
    log, resumed = root.log(), {}
    for index in range(1, len(log)):
        performed.clear()
        fork = await root.fork(log[index])
        result = await fork.resume()
        calls = sorted(results_in(log[: index + 1]) + performed)
        resumed[index] = {"result": result, "files": changed_files(fork), "performed": calls}
        await fork.close()
    performed.clear()
    replayed = await (await root.fork()).replay()
    is_unchanged = replayed.diverged_at is None and replayed.scope.head == root.head
    return {"resumed": resumed, "replayed": [replayed.result, is_unchanged, performed]}


async def main(action, project, name):
    async with sp.open(project, branch=name, model=sp.ScriptedModel(reply)) as root:
        report = await (record(root, globals()[name]) if action == "record" else resume(root))
    print(json.dumps({"python": sys.version_info[:2], **report}))
