"""A tiny language model with random weights, and a task that it can learn. They need the hf extra."""

import string
from dataclasses import dataclass

import shepherd as sp
from shepherd.suites import Example, Score

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CONTEXT = 600


def make_model(path):
    """Every pair of letters is a token too, so sampled letters seldom encode again as they were sampled."""
    import tokenizers
    import torch
    import transformers

    merges = [(a, b) for a in "abcdefgh" for b in "abcdefgh"]
    pieces = ["<s>", "</s>", *string.printable, *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    core.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(path)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(pieces),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


@sp.task
async def chat(instruction: str) -> str:
    """Three turns of one conversation."""
    scope, after, said = sp.current(), "", ""
    for _ in range(3):
        intent = sp.events.ModelIntent(
            after=after, messages=(sp.Message("user", instruction),), settings={"max_output_tokens": 6}
        )
        reply = await scope.emit(intent)
        after, said = reply.at, said + reply.message.content
    return said


@dataclass(frozen=True, kw_only=True)
class Letters(Example):
    """The reward is the share of the result that is in upper case."""

    async def check(self, scratch):
        said = scratch.head.event.result
        return Score(sum(map(str.isupper, said)) / max(len(said), 1))


def letters(*names):
    return [Letters(name=name, instruction=f"Say {name}.") for name in names]
