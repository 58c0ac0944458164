"""Finds the documents that a claim rests on, in three hops. The first 21 titles of the result count."""

from typing import Any

import shepherd as sp


@sp.task
async def summarize(claim: str, notes: str, hits: list[dict[str, str]]) -> str:
    passages = "\n".join(f"{hit['title']}: {hit['text']}" for hit in hits)
    return await sp.ask(f"Sum up what is known about this claim.\n\n{claim}\n\n{notes}\n{passages}")


@sp.task
async def next_query(claim: str, notes: str) -> str:
    return await sp.ask(f"Write one search query for what is still unknown.\n\n{claim}\n\nKnown: {notes}")


@sp.task
async def solve(claim: str, search: sp.Tool[Any, Any]) -> list[str]:
    hits, notes = await search(claim), ""
    titles = [hit["title"] for hit in hits]
    for _ in range(2):
        notes = await summarize(claim, notes, hits)
        hits = await search(await next_query(claim, notes))
        titles += [hit["title"] for hit in hits]
    return titles
