"""Training at a real Tinker server. docs/training.md says how to start one.

SKYRL_URL is its address, and SKYRL_MODEL its base model, which the local trainer loads too. For the losses to agree
closely, its config.json has to say float32, as the local trainer computes in that on a CPU.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from tiny import chat, letters

import shepherd as sp
from shepherd.meta.treerl import Sampler
from shepherd.training import Settings
from shepherd.training.backends import backend_for

BASE = os.environ.get("SKYRL_MODEL")
pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings(
        "ignore::pytest.PytestUnraisableExceptionWarning"
    ),  # The SDK leaves sockets open.
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not BASE, reason="needs SKYRL_URL and SKYRL_MODEL"),
]
TRAIN = """
import asyncio, json, sys
from tiny import chat, letters
from shepherd.training import Settings, train

settings = Settings(steps=4, tasks_per_step=1, roots=2, branches=1, choose="uniform", learning_rate=0.001)
show = lambda figures: print(json.dumps(figures), flush=True)
asyncio.run(train(sys.argv[1], chat, letters("HELLO", "YES"), sys.argv[2], settings, on_step=show))
"""


@pytest.fixture(autouse=True)
def skyrl(monkeypatch, no_outside_settings):
    monkeypatch.setenv("TINKER_BASE_URL", os.environ["SKYRL_URL"])
    monkeypatch.setenv("TINKER_TELEMETRY", "0")


async def test_its_loss_agrees_with_the_local_trainers(project):
    """The recorded logprobs are moved, so that the ratios matter, and some are clipped."""
    async with sp.open(project, model=f"tinker:{BASE}") as root:
        batch = await Sampler(root, chat, roots=2, branches=1, choose="uniform").sample(letters("HELLO"))
    random, losses = Random(0), []
    sequences = [
        replace(each, logprobs=[value + random.uniform(-0.5, 0.5) for value in each.logprobs])
        for each in batch.sequences()
    ]
    for provider in ("tinker", "hf"):
        backend = await backend_for(f"{provider}:{BASE}", Settings())
        await backend.start(None)
        losses.append((await backend.update(sequences))["loss"])
        await backend.close()
    unmoved = -sum(sum(each.advantages) for each in sequences) / sum(sum(each.mask) for each in sequences)
    print(f"Loss at the server {losses[0]:.5f}, here {losses[1]:.5f}, and with ratios of 1 {unmoved:.5f}.")
    assert abs(losses[0] - losses[1]) < 0.01 * abs(losses[1] - unmoved)


def test_it_takes_several_steps_and_resumes_after_a_kill(tmp_path):
    command = [sys.executable, "-c", TRAIN, f"tinker:{BASE}", tmp_path / "run"]
    options = {"cwd": Path(__file__).parent.parent, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as killed:
        before = [json.loads(killed.stdout.readline()) for _ in range(3)]
        killed.kill()
    after = [json.loads(line) for line in subprocess.run(command, check=True, **options).stdout.splitlines()]
    print(*before, *after, sep="\n")
    history = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert history == before + after and [each["step"] for each in history] == [0, 1, 2, 3, 4]
    assert all(each["rollouts"] == 4 and not each["errors"] for each in history[1:])
    assert sum(each["loss"] != 0 for each in history[1:]) >= 3
