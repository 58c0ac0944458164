"""Making a failing case small."""

from .spelling import make, split


async def shrink(moves, failure, fails):
    """Take away moves and lines of tasks while `fails` still gives a failure. Gives the case and its failure."""
    while True:
        for candidate in _smaller(moves):
            if found := await fails(candidate):
                moves, failure = candidate, found
                break
        else:
            return moves, failure


def _smaller(moves):
    yield from _without_runs(moves)
    for place, move in enumerate(moves):
        for simpler in _simpler(move):
            yield [*moves[:place], simpler, *moves[place + 1 :]]


def _without_runs(items):
    """The list less one run of items, the longest runs first."""
    size = max(len(items) // 2, 1)
    while size:
        for start in reversed(range(0, len(items), size)):
            yield items[:start] + items[start + size :]
        size //= 2


def _simpler(move):
    kind, fields = split(move["verb"])
    if move["scope"]:
        yield {**move, "scope": 0}
    if (task := fields.get("task")) == "agent":
        yield {**move, "verb": make(kind, task=make("body", lines=[]))}
    elif task:
        for lines in _without_runs(task["body"]["lines"]):
            yield {**move, "verb": make(kind, task=make("body", lines=lines))}
