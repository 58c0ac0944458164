"""A command writes its shell's report itself, and so can write anything there."""

import random

from helpers import out

PIECES = [
    "\\0",
    "declare -x ",
    "A",
    "=",
    '"',
    "$\\047",
    "\\047",
    "\\\\",
    "\\n",
    "[1]+  Running  ",
    " &",
    "\\377",
    "/",
    "~",
]


async def test_no_report_breaks_the_scope(root):
    rng, start = random.Random(0), root.head
    for _ in range(150):
        report = "".join(rng.choices(PIECES, k=rng.randrange(60)))
        await root.sh(f"printf '{report}' >&199; kill -9 $$")
        assert await out(root, "echo alive") == "alive\n", report
        await root.revert(start)


async def test_any_exported_value_comes_back(root):
    rng = random.Random(0)
    for _ in range(40):
        value = bytes(
            rng.choice([*b"\\\"'$`\n\t =a", rng.randrange(1, 256)]) for _ in range(rng.randrange(20))
        )
        await out(root, "export V=$'" + "".join(f"\\{byte:03o}" for byte in value) + "'")
        assert (await out(root, 'printf %s "$V" | od -v -An -tx1')).split() == value.hex(" ").split()
