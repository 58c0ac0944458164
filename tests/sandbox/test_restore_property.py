"""Random file operations, forks and reverts: every commit must give back what was seen at the time."""

import random

import pytest
from helpers import PYTHON, cache_of, out, seeds

import shepherd as sp
from shepherd.trace.directory.checkout import remove_tree

pytestmark = pytest.mark.usefixtures("backend")

NAMES = [
    "a",
    "b",
    "d",
    "d/a",
    "d/e",
    "d/e/f",
    "src",
    "src/app.py",
    "README",
    "'sp ace'",
    "$'\\xff'",
    "$TMPDIR/t",
    "~/h",
]
OPERATIONS = [
    "echo {n} > {p}",
    "echo {n} >> {p}",
    "mkdir -p {p}",
    "mkdir -p {p} && echo {n} > {p}/a",
    "rm -rf {p}",
    "rm -rf {p} && mkdir {p}",
    "rm -rf {p} && echo {n} > {p}",
    "mv -T {p} {q}",
    PYTHON + " -I -S -c 'import os, sys; os.rename(*sys.argv[1:])' {p} {q}",
    "cp -a {p} {q}",
    "ln -sfT ../src {p}",
    "ln -sfT a {p}",
    "chmod {mode} {p}",
    "touch -h -d @{n} {p}",
    "truncate -s {n} {p}",
    "sed -i s/1/2/ {p}",
    "export V{v}={n}",
    "unset V{v}",
    "cd {p}",
]
# Only the tools' view of the files counts here, not Shepherd's own.
LOOK = """{ pwd; env | grep '^V[0-9]=' | sort; (cd "$SHEPHERD_PROJECT"; set -- . $TMPDIR/t ~/h
find "$@" -type d -printf '%p %m\\n' -o -printf '%p %y %m %s %T@ %l\\n' | sort
find "$@" -type f -exec cksum {} + | sort) 2>/dev/null
} | sed "s|$SHEPHERD_PROJECT|PROJECT|g; s|$TMPDIR|TMP|g; s|$HOME|HOME|g" """


def operation(rng, backend):
    # A link to $TMPDIR or ~ holds an absolute path, which only the overlay keeps from scope to scope.
    choices = [*OPERATIONS, "ln -sfT {q} {p}"] if backend == "overlay" else OPERATIONS
    text = rng.choice(choices).format(
        n=rng.randrange(1, 5000),
        v=rng.randrange(3),
        p=rng.choice(NAMES),
        q=rng.choice(NAMES),
        mode=rng.choice(["755", "700", "711", "775"]),
    )
    return f'cd "$SHEPHERD_PROJECT"; {text}' if rng.random() < 0.8 else text


@pytest.mark.parametrize("seed", seeds(1, 6))
async def test_every_commit_restores_what_was_seen(project, seed, backend):
    rng, seen = random.Random(seed), []
    async with sp.open(project) as root:
        scopes = [root]
        seen.append((root.head, await out(root, LOOK)))
        for _ in range(60):
            scope, roll = rng.choice(scopes), rng.random()
            commit, state = rng.choice(seen)
            if roll < 0.12:
                scopes.append(fork := await scope.fork(commit))
                assert await out(fork, LOOK) == state
            elif roll < 0.24:
                await scope.revert(commit)
                assert await out(scope, LOOK) == state
            else:
                # The look is part of the same command, so it shows the live files, before any capture.
                steps = "; ".join(operation(rng, backend) for _ in range(rng.randint(1, 4)))
                state = await out(scope, f"{{ {steps}; }} >/dev/null 2>&1\n{LOOK}")
                seen.append((scope.head, state))
    assert len({state for _, state in seen}) > 20

    # With every cache gone, the store alone must give the same.
    remove_tree(str(cache_of(project)))
    async with sp.open(project, branch="main") as root:
        for commit, state in rng.sample(seen, len(seen)):
            await root.revert(commit)
            assert await out(root, LOOK) == state
