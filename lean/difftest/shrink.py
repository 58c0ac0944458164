"""Making a failing case small."""


async def shrink(case, failure, fails, smaller):
    """Go on to `smaller` cases while `fails` still gives a failure. Gives the last case and its failure."""
    while True:
        for candidate in smaller(case):
            if found := await fails(candidate):
                case, failure = candidate, found
                break
        else:
            return case, failure


def without_runs(items):
    """The list less one run of items, the longest runs first."""
    size = max(len(items) // 2, 1)
    while size:
        for start in reversed(range(0, len(items), size)):
            yield items[:start] + items[start + size :]
        size //= 2
