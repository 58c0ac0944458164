"""Solves a competition problem in five stages."""

import shepherd as sp


@sp.task
async def restate(problem: str) -> str:
    return await sp.ask(f"Say what this problem gives and what it asks for.\n\n{problem}")


@sp.task
async def plan(problem: str, goal: str) -> str:
    return await sp.ask(f"Outline a way to solve this problem.\n\n{problem}\n\nIn short: {goal}")


@sp.task
async def work(problem: str, outline: str) -> str:
    return await sp.ask(f"Solve this problem step by step.\n\n{problem}\n\nA plan: {outline}")


@sp.task
async def review(problem: str, solution: str) -> str:
    return await sp.ask(f"Check this solution, and correct any mistake.\n\n{problem}\n\nSolution: {solution}")


@sp.task
async def conclude(problem: str, checked: str) -> str:
    return await sp.ask(f"Give the final answer, inside \\boxed{{}}.\n\n{problem}\n\nWorking: {checked}")


@sp.task
async def solve(problem: str) -> str:
    outline = await plan(problem, await restate(problem))
    solution = await work(problem, outline)
    return str(await conclude(problem, await review(problem, solution)))
