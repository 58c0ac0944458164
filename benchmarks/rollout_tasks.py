"""The scripted policy and the task of rollouts.py. They are in a module of their own, which is sent to the nodes."""

import asyncio
from dataclasses import dataclass

import shepherd as sp
from shepherd.suites import Example, Score

TURNS, TURN_SECONDS = 8, 2.0


class SlowPolicy:
    """Each reply is a command that writes to a file. Its token ids are bytes."""

    name = "slow"

    async def complete(self, request):
        await asyncio.sleep(
            TURN_SECONDS if request.max_output_tokens != 1 else 0
        )  # The sampler's probe is free.
        text = f"```bash\necho {request.seed} {request.turn} >> lines\n```"
        prompt, sampled = list(request.messages[-1].content.encode()), list(text.encode())
        info = {"prompt_offset": 0, "new_prompt_token_ids": prompt, "completion_token_ids": sampled}
        return sp.Reply(sp.Message("assistant", text), info={**info, "logprobs": [-1.0] * len(sampled)})


@sp.task(text_mode=True, system="Go.", max_turns=TURNS)
async def agent(instruction: str) -> str:
    """Do it."""


@dataclass(frozen=True, kw_only=True)
class Lines(Example):
    """Its verifier is a command, which runs in a fork."""

    async def check(self, scratch):
        return Score(int((await scratch.sh("wc -l < lines")).stdout) / TURNS)
