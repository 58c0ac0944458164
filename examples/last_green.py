"""When an agent leaves the tests failing, go back to its last green step and have it carry on, warned.

shepherd run examples/last_green.py:keep_green --arg goal="..." --arg check="pytest -q" --model M
"""

import shepherd as sp


@sp.task
async def work(goal: str) -> str:
    """Reach the goal."""


@sp.task
async def keep_green(goal: str, check: str, retries: int = 3) -> bool:
    here = sp.current()
    worker = await here.fork()
    start = worker.head
    await worker.run(work, goal)
    while broke := await worker.bisect(check, good=start):
        before = worker.log()[: broke.index]
        turns = [commit for commit in before[start.index :] if commit.event.kind == "model.intent"]
        if not turns or (retries := retries - 1) < 0:
            return False
        await worker.revert(before[turns[-1].index - 1])
        await worker.inject(f"Your next change broke `{check}`, and was undone. Find another way.")
        await worker.resume()
    await here.merge(worker)
    return True


if __name__ == "__main__":
    from scripted import bash, demonstrate

    def script(request):
        warned = any("undone" in message.content for message in request.messages)
        turns = [
            bash("echo 'a = 1' >> app.py"),
            bash(f"echo 'b = {'2' if warned else ''}' >> app.py"),
            "Done.",
        ]
        return turns[request.turn]

    demonstrate(keep_green.bind("Add a and b.", "! grep '= $' app.py"), script, files={"app.py": ""})
