"""128 rollouts of eight turns, all at once on two Ray nodes, beside the time that their scripted policy takes.

    python benchmarks/rollouts.py

It starts both nodes on this machine's loopback. The first batch starts their workers, and is not counted. Exits 1 if
the median batch takes more than 1.25x the policy's own time.
"""

import argparse
import asyncio
import os
import sys
import tempfile
from pathlib import Path

from common import Table, Times

# isort: split
from bridges.ray_cluster import ADDRESS, kill_with_descendants, start_node
from rollout_tasks import TURN_SECONDS, TURNS, Lines, SlowPolicy, agent

import shepherd as sp
from shepherd.bridges.ray import RayExecutor
from shepherd.meta.treerl import Sampler


async def main(project: Path, given: argparse.Namespace) -> bool:
    table, batches = Table(), Times()
    tasks = [Lines(name=str(number), instruction="Count.") for number in range(given.rollouts // 8)]
    async with RayExecutor(ADDRESS, given.rollouts) as executor, sp.open(project, model=SlowPolicy()) as root:
        sampler = Sampler(root, agent, roots=8, branches=0, executor=executor)
        for seed in range(1 + given.batches):
            with batches.sample():
                batch = await sampler.sample(tasks, seed=seed)
            assert [(each.reward, len(each.turns)) for each in batch.rollouts] == [
                (1, TURNS)
            ] * given.rollouts
    own, name = Times([TURNS * TURN_SECONDS]), f"{given.rollouts} rollouts of {TURNS} turns"
    table.within(name, Times(batches[1:]), "the policy's own time", own, 1.25)
    table.within("The first batch, which starts the workers", Times(batches[:1]), "the same", own)
    return not table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=128, help="a multiple of 8")
    parser.add_argument("--batches", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # Ray's sockets need a short path.
        (project := Path(name, "project")).mkdir()
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex()
        )
        os.environ.update(RAY_TMPDIR=name, XDG_DATA_HOME=name)
        head = [
            "--head",
            f"--port={ADDRESS.rpartition(':')[2]}",
            "--include-dashboard=false",
            "--disable-usage-stats",
        ]
        nodes = [
            start_node("first", Path(name), *head),
            start_node("second", Path(name), f"--address={ADDRESS}"),
        ]
        try:
            is_met = asyncio.run(main(project, given))
        finally:
            for node in nodes:
                kill_with_descendants(node.pid)
    sys.exit(not is_met)
