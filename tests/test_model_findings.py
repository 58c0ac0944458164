"""Cases in which the runtime once differed from the Lean model. They need no Lean."""

import subprocess

import pytest
from helpers import on_disk

import shepherd as sp
from shepherd.trace.directory.timeline import Timeline
from shepherd.trace.storage import gc


async def test_an_edited_task_that_begins_with_a_compensable_tool_can_be_replayed_again(root):
    released = []

    @sp.tool(compensate=lambda seat: released.append(seat))
    async def reserve(seat: int) -> None:
        pass

    @sp.task
    async def original() -> str:
        return "nothing"

    @sp.task
    async def edited() -> str:
        await reserve(3)
        return "reserved"

    await root.run(original)
    first = await root.replay(edited)
    second = await first.scope.replay()
    assert (second.result, second.diverged_at) == ("reserved", None)

    await second.scope.discard()
    await first.scope.discard()
    assert released == [3]


async def test_an_interceptor_sees_the_recorded_files_when_a_replay_takes_up_a_pending_intent(root):
    @sp.task
    async def work() -> None:
        await sp.current().write("README", "edited\n")
        await sp.sh("true")

    seen = []

    async def look(intent):
        seen.append(sp.current().head.read("README"))

    await root.run(work)
    pending = await root.fork(next(commit for commit in root.log() if commit.event.kind == "shell.intent"))
    with pending.intercept(look):
        await pending.replay()
    assert seen == [b"edited\n"]


@pytest.mark.parametrize("command", ["echo same > README", "rm README", "echo same > new"])
async def test_following_a_revert_keeps_a_change_that_the_user_had_made_too(project, root, command):
    start = root.head
    subprocess.run(command, shell=True, cwd=project, check=True)
    users = on_disk(project)
    await root.sh(f"{command}; echo agent > other")
    await root.apply()
    await root.revert(start)
    assert (await root.apply()).paths == ["other"]
    assert on_disk(project) == users


async def test_following_a_revert_reaches_a_file_that_the_user_had_moved(project, root):
    start = root.head
    (project / "src").rename(project / "lib")
    users = on_disk(project)
    await root.sh("sed -i s/five/FIVE/ src/app.py")
    assert (await root.apply()).paths == ["lib/app.py"]
    await root.revert(start)
    await root.apply()
    assert on_disk(project) == users


async def test_a_meta_agent_that_emitted_a_model_call_in_another_scope_resumes(project):
    @sp.task
    async def meta() -> str:
        child = await sp.current().fork()
        reply = await child.emit(sp.events.ModelIntent(messages=(sp.Message("user", "Hello."),)))
        return reply.message.content

    async with sp.open(project, model=sp.ScriptedModel(["Hi."])) as root:
        await root.run(meta)
        assert await (await root.fork(root.log()[-2])).resume() == "Hi."


async def test_a_commit_that_gc_has_just_pruned_is_not_applied(project):
    async with sp.open(project) as root:
        scope = await root.fork()
        await scope.write("README", "edited\n")
        number = scope.head.seq
        await scope.discard()
    with sp.Store(project) as store:
        snapshot = store.graph.get(number).snapshot
        assert gc.collect(store, 0, lambda *_: None).commits
        with pytest.raises(sp.UnknownRef, match="pruned"):
            Timeline(store).begin_apply(number, None, (snapshot, snapshot), [], [], ignored=False)


@pytest.mark.parametrize("operation", ["merge", "sync"])
async def test_a_task_that_is_resumed_at_its_own_merge_gets_the_report_of_that_merge(project, operation):
    @sp.task
    async def meta() -> list[list[str]]:
        own = sp.current()
        if operation == "sync":
            return [(await own.sync()).paths for _ in range(2)]
        child = await own.fork()
        await child.write("new", "text\n")
        return [(await own.merge(child)).paths for _ in range(2)]

    async with sp.open(project) as root:
        (project / "new").write_text("text\n")
        assert await root.run(meta) == [["new"], []]
        for commit in root.log()[1:-1]:
            assert await (await root.fork(commit)).resume() == [["new"], []]
