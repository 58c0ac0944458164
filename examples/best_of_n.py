"""Try a task in several forks at once, and keep the first that passes a check.

shepherd run examples/best_of_n.py:best_of --arg issue="..." --arg check="pytest -q" --model M
"""

import asyncio

import shepherd as sp


@sp.task
async def fix(issue: str) -> str:
    """Fix the issue."""


@sp.task
async def best_of(issue: str, check: str, n: int = 4) -> bool:
    here = sp.current()
    tries = [await here.fork() for _ in range(n)]
    await asyncio.gather(*(fork.run(fix.options(seed=seed), issue) for seed, fork in enumerate(tries)))
    for fork in tries:
        if (await fork.sh(check)).exit_code == 0:
            await here.merge(fork)
            return True
    return False


if __name__ == "__main__":
    from scripted import bash, demonstrate

    def script(request):
        return "Done." if request.turn else bash(f"echo {40 + request.seed} > answer")

    demonstrate(best_of.bind("Write the answer.", "grep -x 42 answer"), script)
