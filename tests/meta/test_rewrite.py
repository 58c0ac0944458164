"""Reading the instruction out of a reflecting model's reply."""

import pytest

from shepherd.meta.optimizer.rewrite import unfenced


@pytest.mark.parametrize(
    "reply",
    [
        "Do it.",
        "```\nDo it.\n```",
        "```\r\nDo it.\r\n```\r\n",
        "Here:\n```text\nDo it.\n```\nAs in:\n```\nx\n```",
        "```text\nDo it.",
        "Here:\n```\nDo it.",
        "Do it.\n```",
        "Do it.\n```\nThis is better.",
        "```\nDo it.```",
        "``` Do it.\n```",
        "```Do it.```",
    ],
)
def test_no_fence_is_left_in_the_instruction(reply):
    assert unfenced(reply) == "Do it."


@pytest.mark.parametrize("ticks", ["```", "````"])
@pytest.mark.parametrize("instruction", ["Answer as:\n```json\n{}\n```", "Answer in a ``` block."])
def test_the_instructions_own_fences_stay(ticks, instruction):
    assert unfenced(f"{ticks}\n{instruction}\n{ticks}") == instruction
