"""Answers a request that has exact constraints, in five stages."""

import shepherd as sp


@sp.task
async def constraints(prompt: str) -> str:
    return await sp.ask(f"List the rules that an answer to this request has to follow.\n\n{prompt}")


@sp.task
async def outline(prompt: str, rules: str) -> str:
    return await sp.ask(f"Outline an answer to this request.\n\n{prompt}\n\nRules: {rules}")


@sp.task
async def draft(prompt: str, points: str) -> str:
    return await sp.ask(f"Answer this request.\n\n{prompt}\n\nAn outline: {points}")


@sp.task
async def critique(prompt: str, answer: str) -> str:
    return await sp.ask(f"Say which rules of the request this answer breaks.\n\n{prompt}\n\nAnswer: {answer}")


@sp.task
async def revise(prompt: str, answer: str, faults: str) -> str:
    return await sp.ask(
        f"Write the final answer alone.\n\n{prompt}\n\nDraft: {answer}\n\nIts faults: {faults}"
    )


@sp.task
async def solve(prompt: str) -> str:
    answer = await draft(prompt, await outline(prompt, await constraints(prompt)))
    return str(await revise(prompt, answer, await critique(prompt, answer)))
