"""Cases in which the runtime once differed from the Lean model. They need no Lean."""

import shepherd as sp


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
