"""What sharing a tree's prefix saves in training, and what the sandbox and the trace cost in sampling it.

    python benchmarks/trees.py hf:MODEL

A real model samples one tree of the paper's shape: 8 roots of up to 8 turns, with 4 branches each, under a long system
prompt. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time

import peft
import torch

import shepherd as sp
from shepherd.meta.treerl import Sampler
from shepherd.models.hf import HuggingFace, loaded
from shepherd.suites import TerminalSuite
from shepherd.training.loss import backward

SPEEDUP, OVERHEAD = 3, 0.05


class Remembering:
    """Asked the same again, it answers at once, which leaves the time of all but the model."""

    def __init__(self, model):
        self.model, self.name, self.replies = model, model.name, {}

    async def complete(self, request):
        if (key := (request.seed, request.turn)) not in self.replies:
            self.replies[key] = await self.model.complete(request)
        return self.replies[key]


async def sampled(policy, agent, tasks):
    with tempfile.TemporaryDirectory() as project:
        async with sp.open(project, model=policy, store=f"{project}/.shepherd") as root:
            started = time.perf_counter()
            batch = await Sampler(
                root, agent, choose="uniform", executor=sp.Executor(40), command_timeout=2
            ).sample(tasks)
            return batch, time.perf_counter() - started


def timed(model, sequences, share):
    model.zero_grad()
    started = time.perf_counter()
    backward(model, sequences, share=share)
    gradients = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).cpu()
    return time.perf_counter() - started, gradients


async def main(given):
    name, suite = given.model.removeprefix("hf:"), TerminalSuite(3, 1)
    (model, tokenizer), agent = loaded(name), suite.agent()
    rules = " ".join(f"Rule {n}: leave the file keep{n}.txt as it is." for n in range(given.prompt))
    rules = tokenizer.decode(tokenizer.encode(rules, verbose=False)[: given.prompt])
    agent = agent.options(system=f"{rules}\n\n{agent.settings['system']}", max_turns=8, temperature=0.7)
    policy = Remembering(HuggingFace(name, (model, tokenizer)))
    batch, whole = await sampled(policy, agent, suite.examples())
    calls, idle = len(policy.replies), 1 - policy.model.seconds / whole
    _, rest = await sampled(policy, agent, suite.examples())
    if len(policy.replies) != calls:
        sys.exit("The second sampling took another course than the first. Run this again.")
    usage = sum((reply.usage for reply in policy.replies.values()), sp.Usage())
    print(
        f"{len(batch.rollouts)} rollouts, {calls} turns: {whole:.1f} s, in {idle:.1%} of which the model waited."
    )
    print(f"Prompt tokens computed: {usage.input_tokens - usage.cached_tokens:,} of {usage.input_tokens:,}.")
    print(
        f"Sandbox and trace alone: {rest:.1f} s, {rest / whole:.1%} (target: under {OVERHEAD:.0%}).",
        flush=True,
    )

    draw = random.Random(0)
    for sequence in (sequences := batch.sequences()):  # Equal rewards would leave nothing to compute.
        sign = draw.choice((-1.0, 1.0))
        sequence.advantages = [sign * trains for trains in sequence.mask]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    (shared, ours), (naive, theirs) = (timed(model, sequences, share) for share in (True, False))
    print(f"Forward and backward on {sum(len(each.tokens) for each in sequences):,} tokens:", end=" ")
    print(f"{shared:.1f} s shared, {naive:.1f} s naive, {naive / shared:.1f}x (target: at least {SPEEDUP}x).")
    print(f"The gradients differ by {(ours - theirs).norm() / theirs.norm():.1e} of their norm.")
    return naive / shared >= SPEEDUP and rest / whole < OVERHEAD


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="hf:NAME")
    parser.add_argument("--prompt", type=int, default=1000, help="tokens added to the system prompt")
    sys.exit(not asyncio.run(main(parser.parse_args())))
