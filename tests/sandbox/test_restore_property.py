"""Random file operations, forks and reverts: every commit must give back what was seen at the time."""

import random

import pytest
from helpers import cache_of, out, seeds
from random_steps import LOOK, operation

import shepherd as sp
from shepherd.trace.directory.checkout import remove_tree

pytestmark = pytest.mark.usefixtures("backend")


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
