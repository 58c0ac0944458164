"""`hf:` on a tiny model with random weights, which the tests build. Skipped without the hf extra."""

import asyncio
import dataclasses

import pytest
from models.support import commits, question, work
from msgspec.structs import replace
from tiny import CONTEXT, TEMPLATE, make_model

import shepherd as sp
from shepherd.models.hf import HuggingFace, loaded
from shepherd.models.hf_prompts import Prompter
from shepherd.trace.messages import ToolSpec

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
async def model(folder):
    yield (model := HuggingFace(str(folder)))
    await model.close()


def user(text):
    return sp.Message("user", text)


def sequence(infos):
    """The tokens of a conversation, and the logprob of each sampled one by its position."""
    tokens, logprobs = [], {}
    for info in infos:
        tokens[info["prompt_offset"] :] = info["new_prompt_token_ids"]
        logprobs |= dict(enumerate(info["logprobs"], len(tokens)))
        tokens += info["completion_token_ids"]
    return tokens, logprobs


async def test_training_gets_the_sampled_ids_across_a_reopening(project, folder, tokenizer):
    @sp.task
    async def number() -> int:
        """Name a number."""

    task = number.options(text_mode=True, system="Be brief.", seed=1, temperature=0.8, max_output_tokens=60)
    async with sp.open(project, branch="b", model=f"hf:{folder}") as root:
        with pytest.raises(sp.LimitExceeded):
            await root.run(task.options(max_turns=2))
    async with sp.open(project, branch="b") as root:
        with pytest.raises(sp.LimitExceeded):
            await root.resume(task.options(max_turns=3, seed=2))
        replies = commits(root, "model.outcome")
        tokens, logprobs = sequence(reply.info for reply in replies)
        text = tokenizer.apply_chat_template(
            [{"role": message.role, "content": message.content} for message in root.messages()],
            tokenize=False,
        )
        assert replies[-1].usage.total_tokens == len(tokens)

    assert text.startswith(tokenizer.decode(tokens))
    assert tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False) != tokens
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]
    expected = torch.log_softmax(logits / 0.8, -1)
    assert logprobs == pytest.approx({at: float(expected[at - 1, tokens[at]]) for at in logprobs}, abs=1e-3)


async def test_siblings_share_the_cache_and_sample_as_they_would_alone(model, folder):
    requests = [
        sp.Request((user("A shared opening. " * 20), user(f"{n}?")), seed=n, max_output_tokens=8)
        for n in range(3)
    ]
    first, *others = await asyncio.gather(*map(model.complete, requests))
    assert first.usage.cached_tokens == 0
    rest = len("0?</s>\n<s>assistant\n")
    assert all(reply.usage.input_tokens - reply.usage.cached_tokens < rest for reply in others)
    again = await model.complete(requests[0])
    assert (again.message, again.usage.cached_tokens) == (first.message, first.usage.input_tokens - 1)

    fresh = HuggingFace(str(folder))
    alone = await fresh.complete(requests[2])
    await fresh.close()
    assert alone.message == others[1].message
    assert alone.info["logprobs"] == pytest.approx(others[1].info["logprobs"], abs=1e-3)


async def test_overlapping_calls_share_passes_and_get_the_logprobs_of_a_plain_forward(folder, monkeypatch):
    monkeypatch.setattr("shepherd.models.hf_sampler.CACHE_BYTES", 200_000)  # Nodes are freed and used again.
    parts, passes = loaded(str(folder)), []
    parts[0].register_forward_hook(lambda *_: passes.append(1))
    model = HuggingFace(str(folder), parts)
    requests = [
        sp.Request((user("ab" * 20 * (n % 3) + "xyz"[n % 3] * 9 * n),), seed=n, max_output_tokens=4 + n)
        for n in range(12)
    ]
    replies = [reply for _ in range(2) for reply in await asyncio.gather(*map(model.complete, requests))]
    await model.close()
    assert len(passes) < sum(reply.usage.output_tokens for reply in replies) / 3
    for reply in replies:
        tokens, logprobs = sequence([reply.info])
        with torch.no_grad():
            expected = torch.log_softmax(
                parts[0](torch.tensor([tokens], device=parts[0].device)).logits[0], -1
            )
        assert logprobs == pytest.approx(
            {at: float(expected[at - 1, tokens[at]]) for at in logprobs}, abs=1e-3
        )


async def test_a_cancelled_call_leaves_a_sound_cache(model):
    request = sp.Request((user("Hi."),), temperature=0, max_output_tokens=40)
    call = asyncio.ensure_future(
        model.complete(dataclasses.replace(request, on_text=lambda _: call.cancel()))
    )
    with pytest.raises(asyncio.CancelledError):
        await call
    after = await model.complete(request)
    fresh = HuggingFace(model.model)
    assert after.usage.cached_tokens
    assert after.message == (await fresh.complete(request)).message
    await fresh.close()


async def test_the_cache_is_bounded(model, monkeypatch):
    monkeypatch.setattr("shepherd.models.hf_sampler.CACHE_BYTES", 1)
    cached = [
        (await model.complete(sp.Request((user(letter * 50),), max_output_tokens=1))).usage.cached_tokens
        for letter in "xxyx"
    ]
    assert cached[1] > 50 > cached[3]


async def test_streaming_and_sampling_options(model):
    async def sample(**settings):
        return (await model.complete(sp.Request((user("Hi."),), max_output_tokens=12, **settings))).message

    pieces = []
    assert await sample(temperature=0, on_text=pieces.append) == (greedy := await sample(temperature=0))
    assert len(pieces) > 1
    assert "".join(pieces) == greedy.content
    assert await sample(seed=1) == await sample(seed=1) != await sample(seed=2)
    assert len({(await sample()).content for _ in range(5)}) > 1


@pytest.mark.parametrize("ended", [True, False])
def test_a_later_prompt_extends_the_sampled_tokens_unless_the_past_was_edited(tokenizer, ended):
    prompter, request = Prompter("hf:test", tokenizer), sp.Request((user("Hi."),))
    first, sampled = (
        prompter.encode(request),
        tokenizer.convert_tokens_to_ids(["a", "b", "</s>"][: 2 + ended]),
    )
    reply = prompter.reply(request, first, sampled, ended)
    second = prompter.encode(sp.Request((user("Hi."), reply, user("More."))))
    assert second.earlier == first.new + sampled
    assert tokenizer.decode(second.earlier + second.new).endswith(
        "\nab</s>\n<s>user\nMore.</s>\n<s>assistant\n"
    )
    for edited in [(user("Ho."), reply), (user("Hi."), replace(reply, content="cd"))]:
        assert prompter.encode(sp.Request((*edited, user("More.")))).earlier == []


def test_tool_calls_are_read_from_the_text(tokenizer):
    tokenizer.chat_template = "Use <tool_call>: {{ tools[0].function.name }}" + TEMPLATE
    prompter = Prompter("hf:test", tokenizer)
    request = sp.Request((user("Hi."),), (ToolSpec("bash", "Run it.", {}),))
    prompt = prompter.encode(request)
    text = 'Look. <tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call><tool_call>{</tool_call>'
    reply = prompter.reply(request, prompt, tokenizer.encode(f"{text}</s>", add_special_tokens=False), True)
    assert tokenizer.decode(prompt.new).startswith("Use <tool_call>: bash")
    assert reply.content == "Look."
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("bash", '{"command":"ls"}'),
        ("", "{"),
    ]


@pytest.mark.parametrize("opened_by", ["template", "model"])
def test_calls_in_tags_are_read_and_those_in_thinking_are_not(tokenizer, opened_by):
    """As Qwen3.5 and Qwen3-Coder write them."""
    opening = "<think>\n"
    tokenizer.chat_template = (
        "Use <tool_call>." + TEMPLATE + ("{{ '<think>\n' }}" if opened_by == "template" else "")
    )
    prompter = Prompter("hf:test", tokenizer)
    schema = {"properties": {"command": {"type": "string"}, "timeout": {"type": "number"}}}
    request = sp.Request((user("Hi."),), (ToolSpec("bash", "Run it.", schema),))
    call = "<tool_call>\n<function=bash>\n<parameter=command>\n{}\n</parameter>\n{}</function>\n</tool_call>"
    thinking = (opening if opened_by == "model" else "") + call.format("rm -r .", "")

    def reply(text):
        ids = tokenizer.encode(f"{text}</s>", add_special_tokens=False)
        return prompter.reply(request, prompter.encode(request), ids, True)

    whole = reply(f"{thinking}</think>\nLook." + call.format("42", "<parameter=timeout>\n5\n</parameter>\n"))
    assert whole.content == "Look."
    assert whole.tool_calls == (sp.ToolCall("bash", '{"command":"42","timeout":5}', "call_0_0"),)
    assert reply(thinking).tool_calls == ()


async def test_what_cannot_work_is_explained(project, folder):
    async with sp.open(project, model=f"hf:{folder}") as root:
        with pytest.raises(sp.ModelError, match="text_mode=True"):
            await root.run(work)
        with pytest.raises(sp.LimitExceeded, match=f"no longer fits the context .* of {CONTEXT}"):
            await root.run(question, "x" * CONTEXT)
        with pytest.raises(sp.ModelError, match="cannot be loaded"):
            await root.run(question.options(model=f"hf:{project}"))


async def test_a_sliding_window_model_reads_the_prompt_again(tmp_path, tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, sliding_window=8, **sizes
    )
    transformers.MistralForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model, request = HuggingFace(str(tmp_path)), sp.Request((user("x" * 300),), seed=0, max_output_tokens=4)
    first, second = await model.complete(request), await model.complete(request)
    await model.close()
    assert (second.message, second.usage.cached_tokens) == (first.message, 0)
