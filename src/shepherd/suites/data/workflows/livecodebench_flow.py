"""Writes a program for a contest problem in three stages. The last fenced block of the result is run."""

import shepherd as sp


@sp.task
async def plan(question: str) -> str:
    return await sp.ask(f"Describe an algorithm for this problem that is fast enough.\n\n{question}")


@sp.task
async def write(question: str, idea: str) -> str:
    return await sp.ask(f"Solve this in Python, in one fenced block.\n\n{question}\n\nAn approach: {idea}")


@sp.task
async def review(question: str, program: str) -> str:
    return await sp.ask(
        f"Check this program, and give it whole, corrected, in one fenced block.\n\n{question}\n\n{program}"
    )


@sp.task
async def solve(question: str) -> str:
    return str(await review(question, await write(question, await plan(question))))
