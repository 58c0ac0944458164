"""Refuse commands that destroy work, judged by what they do in a fork rather than by how they are spelt.

A command that passes has run twice, so this suits sandboxes without a network.

shepherd run examples/guard.py:guarded --arg goal="..." --model M
"""

import shepherd as sp


@sp.task
async def work(goal: str) -> str:
    """Reach the goal."""


@sp.task
async def guarded(goal: str, most_deleted: int = 2) -> str:
    here = sp.current()
    worker, rehearsals = await here.fork(), await here.fork()  # The second fork is outside the guard.

    async def guard(intent):
        if intent.kind != "shell.intent":
            return None
        trial = await rehearsals.fork(worker.head)
        await trial.sh(intent.command, timeout=intent.timeout)
        lost = [change.path for change in await trial.diff() if change.status == "deleted"]
        await trial.discard()
        return sp.Deny(f"That would delete {len(lost)} files.") if len(lost) > most_deleted else None

    with worker.intercept(guard):
        result = await worker.run(work, goal)
    await here.merge(worker)
    return result


if __name__ == "__main__":
    from scripted import bash, demonstrate

    def script(request):
        turns = [bash("find . -type f -delete"), bash("rm a.tmp")]
        return turns[request.turn] if request.turn < 2 else f"I was told: {request.messages[3].content}"

    demonstrate(guarded.bind("Tidy up."), script, files={"a.tmp": "", "b.py": "", "c.py": ""})
