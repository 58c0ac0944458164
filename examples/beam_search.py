"""Beam search over an agent's turns. `score` is a command that prints how good a state is."""

import asyncio

import shepherd as sp


@sp.task
async def beam_search(agent: sp.Task, score: str, width: int = 2, forks: int = 3) -> float:
    async def advance(parent: sp.Scope) -> tuple[float, bool, sp.Scope]:
        child = await parent.fork()
        turn = await child.step(agent)
        return float((await child.sh(score, user="")).stdout), turn.done, child

    beam = [sp.current()]
    while True:
        tries = await asyncio.gather(*(advance(parent) for parent in beam for _ in range(forks)))
        tries.sort(key=lambda each: each[:2], reverse=True)
        points, done, best = tries[0]
        if done:
            await sp.current().merge(best)
            return points
        beam = [child for _, ended, child in tries if not ended][:width]


@sp.task
async def collect() -> str:
    """Put two large numbers into the file `numbers`."""


if __name__ == "__main__":
    from itertools import count

    from scripted import bash, demonstrate

    guesses = (bash(f"echo {number % 3} >> numbers") for number in count())
    search = beam_search.bind(collect, "echo $(( $(paste -sd+ numbers) ))")
    demonstrate(search, lambda request: next(guesses) if request.turn < 2 else "Done.")
