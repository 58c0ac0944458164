"""Training a tiny model, here and through other trainers. Skipped without the extras."""

import json
import sys
from unittest.mock import Mock

import pytest
from model_server import ModelServer, Raw, fault
from roots import make_task
from tiny import chat, letters, make_model

import shepherd as sp
from shepherd.cli.main import main
from shepherd.meta.treerl import Choice, Sampler
from shepherd.runtime.agent.task import prompted_agent
from shepherd.suites import HarborSuite
from shepherd.training import Settings, to_tinker, train

torch = pytest.importorskip("torch")
pytest.importorskip("peft")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@sp.task(max_output_tokens=6)
async def twice(instruction: str) -> str:
    return await sp.ask(instruction) + await sp.ask(instruction + "!")


def weights(run):
    from safetensors.torch import load_file

    return torch.cat(
        [each.flatten() for each in load_file(run / "latest/adapter_model.safetensors").values()]
    )


def scalars(folder):
    """The step, tag and value of each. A record is its length and a checksum, an event, and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    for file in folder.iterdir():
        data = file.read_bytes()
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            yield from ((event.step, each.tag, each.simple_value) for each in event.summary.value)


async def test_it_learns_is_carried_on_as_if_never_stopped_and_loads_as_a_model(folder, tmp_path):
    async def run(name, steps, **more):
        settings = Settings(steps=steps, roots=8, branches=1, choose="uniform", learning_rate=0.05, **more)
        return await train(
            f"hf:{folder}", twice, letters("a", "b"), tmp_path / name, settings, held_out=letters("c")
        )

    await run("whole", 2, parquet=True)
    await run("parts", 1)
    await run("parts", 2)
    apart = (weights(tmp_path / "whole") - weights(tmp_path / "parts")).abs()
    assert apart.quantile(0.99) < 1e-4  # Adam can make much of the rounding in a gradient near zero.
    history = await run("parts", 12)
    assert [each["step"] for each in history] == list(range(13))
    assert sum(each["reward"] for each in history[-3:]) > sum(each["reward"] for each in history[1:4]) + 0.3
    assert sorted(each.name for each in (tmp_path / "parts").iterdir()) == [
        ".gitignore", "curves.png", "latest", "metrics.jsonl", "rollouts", "step-12", "tensorboard"
    ]  # fmt: skip
    async with sp.open(tmp_path / "parts/rollouts", model=f"hf:{tmp_path}/parts/latest") as scope:
        assert (await Sampler(scope, twice).evaluate(letters("c"))).mean_reward == history[-1]["held_out"]

    rewards = {step: value for step, tag, value in scalars(tmp_path / "parts/tensorboard") if tag == "reward"}
    assert rewards == pytest.approx({each["step"]: each["reward"] for each in history[1:]})

    from pyarrow import parquet

    rows = parquet.read_table(tmp_path / "whole/batches/000001.parquet").to_pylist()
    assert sum(sum(row["mask"]) for row in rows) == history[1]["tokens"]
    with pytest.raises(sp.ShepherdError, match="has rank 8, not 4"):
        await run("parts", 13, rank=4)
    with pytest.raises(sp.ShepherdError, match="holds other files"):
        await run(".", 1)
    with pytest.raises(sp.InvalidValue, match="both a training task and a held-out one"):
        await train(f"hf:{folder}", twice, letters("a"), tmp_path / "new", held_out=letters("a"))


@pytest.mark.parametrize("agent", [twice, chat], ids=["asking", "emitting"])
async def test_a_seed_repeats_a_batch_and_held_out_tasks_are_run_greedily(folder, project, agent):
    def said(batch):
        return [rollout.head.event.result for rollout in batch.rollouts]

    async with sp.open(project, model=f"hf:{folder}") as root:
        sampler = Sampler(root, agent, roots=2, branches=1, choose="uniform")
        first, again, other = [said(await sampler.sample(letters("a"), seed=seed)) for seed in (0, 0, 1)]
        assert first == again != other
        assert len(set(said(await sampler.evaluate(letters("a"), attempts=3)))) == 1


WRAPPED = """
import json, os, urllib.request
messages = []
for _ in range(3):
    messages.append({"role": "user", "content": os.environ["SHEPHERD_TASK"]})
    body = json.dumps({"model": "its-own", "messages": messages, "max_tokens": 6, "temperature": 0}).encode()
    reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
print(ascii("".join(each["content"] or "" for each in messages[1::2])))
"""


async def test_a_wrapped_agent_is_trained_on_exactly_the_ids_that_were_sampled(folder, tmp_path):
    from pyarrow import parquet

    from shepherd.models.hf import loaded

    agent, run = sp.wrap([sys.executable, "-S", "-c", WRAPPED]), tmp_path / "run"
    settings = Settings(steps=1, roots=3, branches=1, choose="uniform", parquet=True, report_to="wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "MODE": "offline",
            "ERROR_REPORTING": "false",
            "CONFIG_DIR": str(tmp_path),
        }.items():
            patch.setenv(f"WANDB_{name}", value)
        _, step = await train(f"hf:{folder}", agent, letters("a"), run, settings)
        pytest.importorskip("wandb").teardown()
    assert (step["rollouts"], step["errors"]) == (6, 0) and step["gradient_norm"] > 0
    assert b"gradient_norm" in next(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    rows, (model, tokenizer) = (
        parquet.read_table(run / "batches/000001.parquet").to_pylist(),
        loaded(str(folder)),
    )
    assert len(rows) == 6 and sum(sum(row["mask"]) for row in rows) == step["tokens"]
    assert any(tokenizer.encode(tokenizer.decode(row["tokens"])) != row["tokens"] for row in rows)
    for row in rows:
        tokens, mask, recorded = (torch.tensor(row[name]) for name in ("tokens", "mask", "logprobs"))
        logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(-1, tokens[1:, None])[:, 0]
        assert torch.allclose(logprobs * mask[1:], recorded[1:], atol=1e-4)


def test_the_command_takes_one_step_in_real_sandboxes(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = (
        "--steps 1 --roots 2 --branches 1 --test-count 1 --max-output-tokens 2 --max-turns 2 --keep -o run"
    )
    assert main(["train", "terminal:1", "--model", f"hf:{folder}", "--json", *flags.split()]) == 0
    start, step = map(json.loads, capsys.readouterr().out.splitlines())
    assert (start["held_out"], step["rollouts"], step["errors"]) == (0, 8, 0)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1]) == step


async def test_a_suggested_reply_has_its_own_tokens_and_datums_pass_tinkers_types(folder, project):
    tinker = pytest.importorskip("tinker")

    async def choose(root):
        return Choice(1, "hello")

    async with sp.open(project, model=f"hf:{folder}") as root:
        batch = await Sampler(root, chat, roots=2, branches=2, choose=choose, suggest=True).sample(
            letters("a")
        )
    turns = batch.trees[0].branches[0].turns
    assert [turn.off_policy for turn in turns] == [False, True, False]
    assert (
        turns[2].prompt[: len(turns[1].prompt) + len(turns[1].sampled)] == turns[1].prompt + turns[1].sampled
    )
    with pytest.warns(UserWarning, match="almost no weight"):
        to_tinker(sequences := batch.sequences())
    scored = Mock(compute_logprobs=lambda given: Mock(result=lambda: [None, *[-99.0] * (given.length - 1)]))
    datums = to_tinker(sequences, scored)
    assert len(tinker.types.ForwardBackwardInput(data=datums, loss_fn="importance_sampling").data) == 6
    for datum, sequence in zip(datums, sequences, strict=True):
        given = {name: each.to_torch() for name, each in datum.loss_fn_inputs.items()}
        assert [datum.model_input.to_ints()[0], *given["target_tokens"].tolist()] == sequence.tokens
        assert {each.shape for each in given.values()} == {(datum.model_input.length,)}
        assert given["advantages"].tolist() == pytest.approx(sequence.advantages[1:])
        assert (given["logprobs"] == -99).int().tolist() == sequence.off_policy[1:]


@pytest.mark.filterwarnings("ignore")
def test_trl_steps_along_our_gradient(folder, project, tmp_path):
    trl = pytest.importorskip("trl")
    from shepherd.bridges.trl import TreeGRPOTrainer
    from shepherd.models.hf import loaded
    from shepherd.training.loss import backward

    def flat(tensors):
        return torch.cat([each.detach().flatten() for each in tensors])

    def trained(steps):
        plain = {
            "optim": "sgd",
            "max_grad_norm": 0,
            "lr_scheduler_type": "constant",
            "bf16": False,
            "use_cpu": True,
        }
        shape = {"num_generations": 6, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
        args = trl.GRPOConfig(
            str(tmp_path), max_steps=steps, learning_rate=0.5, save_strategy="no", **plain, **shape
        )
        trainer = TreeGRPOTrainer(
            loaded(str(folder), "cpu")[0],
            chat,
            letters("a", "b"),
            args=args,
            branches=2,
            path=project,
            sampling={"choose": "uniform"},
        )
        assert trainer.train().global_step == steps
        return trainer

    trainer, reference = trained(1), loaded(str(folder), "cpu")[0]
    backward(reference, trainer.last_batch.sequences())
    moved = flat(reference.parameters()) - flat(trainer.model.parameters())
    expected = 0.5 * flat(each.grad for each in reference.parameters())
    assert (moved - expected).norm() < 1e-2 * expected.norm()
    assert len(trained(3).last_batch.rollouts) == 12


ANSWERS = {
    "vllm": {
        "choices": [
            {"token_ids": [12, 13, 1], "logprobs": {"token_logprobs": [-1, -2, -3]}, "finish_reason": "stop"}
        ]
    },
    "sglang": {
        "meta_info": {
            "output_token_logprobs": [[-1, 12], [-2, 13], [-3, 1]],
            "finish_reason": {"type": "stop"},
        }
    },
    "llamacpp": {
        "tokens": [12, 13, 1],
        "completion_probabilities": [{"logprob": -n} for n in (1, 2, 3)],
        "stop_type": "eos",
    },
}


async def test_vllm_has_an_endpoint_of_its_own_and_a_reply_that_it_aborted_is_not_kept(
    folder, project, server, monkeypatch
):
    aborted = {"choices": [{**ANSWERS["vllm"]["choices"][0], "finish_reason": "abort"}]}
    with ModelServer(lambda _: Raw(200, ANSWERS["vllm"] if vllm.requests[1:] else aborted)) as vllm:
        monkeypatch.setenv("VLLM_BASE_URL", f"{vllm.url}/v1")
        async with sp.open(project, model=f"vllm:{folder}") as scope:
            await scope.emit(
                sp.events.ModelIntent(
                    "", messages=(sp.Message("user", "a"),), settings={"extra": {"min_p": None}}
                )
            )
    first, second = vllm.requests
    assert first == second and "min_p" not in first
    assert (first["presence_penalty"], first["frequency_penalty"]) == (0, 0)
    assert not server.requests and vllm.headers[0]["authorization"] == "Bearer none"


@pytest.mark.parametrize("provider", ANSWERS)
async def test_a_server_is_sent_the_ids_that_it_sampled(folder, project, monkeypatch, provider):
    """12 and 13 are a and b, which would be encoded again as one token."""
    with ModelServer(lambda _: Raw(200, ANSWERS[provider])) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.env["OPENAI_BASE_URL"])
        async with sp.open(project, model=f"{provider}:{folder}") as root:
            batch = await Sampler(root, chat, roots=1, branches=0).sample(letters("a"))
            turns, sent = (
                batch.trees[0].root.turns,
                [each.get("prompt") or each["input_ids"] for each in server.requests],
            )
            assert ([turn.prompt for turn in turns], batch.trees[0].root.head.event.result) == (
                sent[1:],
                "ababab",
            )
            assert (len(sequence := batch.sequences()), sum(sequence[0].logprobs)) == (1, -18)
            server.script = lambda _: Raw(200, {"choices": [{"text": "ab", "finish_reason": "stop"}]})
            with pytest.raises(sp.ModelError, match=f"{provider}:.* gave no token ids"):
                await Sampler(root, chat).sample(letters("a"))


async def test_sglang_gets_the_adapter_a_limit_that_fits_and_another_try_after_a_nan(
    folder, project, monkeypatch
):
    good = ANSWERS["sglang"]["meta_info"]
    spoilt = [
        {**good, "finish_reason": {"type": "stop", "matched": "NaN happened"}},
        {**good, "output_token_logprobs": [[None, 12], [-3, 1]]},
    ]

    def script(body):
        if len(body["input_ids"]) + body["sampling_params"]["max_new_tokens"] >= 60:
            return fault(
                400, "Requested token count exceeds the model's maximum context length of 60 tokens."
            )
        return Raw(200, {"meta_info": spoilt.pop() if spoilt else good})

    with ModelServer(script) as server:
        monkeypatch.setenv("SGLANG_BASE_URL", server.url)
        async with sp.open(project, model=f"sglang:{folder}:mine") as scope:
            assert (
                await scope.emit(sp.events.ModelIntent("", messages=(sp.Message("user", "a"),)))
            ).message.content == "ab"
            with pytest.raises(sp.LimitExceeded, match="no longer fits"):
                await scope.emit(sp.events.ModelIntent("", messages=(sp.Message("user", "x" * 60),)))
    assert [each["lora_path"] for each in server.requests] == ["mine"] * 5


XML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}\n<tool_call>\nCALL"
    "</tool_call>{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n<think>\n{% endif %}"
)
ARGUMENTS = (
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
)


@pytest.mark.parametrize("is_readable", [True, False])
async def test_a_template_with_calls_in_xml(project, rootfs, owners, tmp_path, monkeypatch, is_readable):
    """The policy does it at once or not at all, and the advisor suggests it in the form of the transcript."""
    from transformers import AutoTokenizer

    call = (
        "<function={{ c.function.name }}>\n" + ARGUMENTS + "</function>\n"
        if is_readable
        else "{{ c.function.name }}"
    )
    tokenizer = AutoTokenizer.from_pretrained(folder := make_model(tmp_path / "model"))
    tokenizer.chat_template = XML.replace("CALL", call)
    tokenizer.save_pretrained(folder)
    right = "<tool_call>\n<function=bash>\n<parameter=command>\necho 42 > answer\n</parameter>\n"
    right += "</function>\n</tool_call>"

    def script(body):
        is_first = "</think>" not in tokenizer.decode(body["prompt"])
        tokens = [
            *tokenizer.encode(f"</think>{right if is_first and body['temperature'] == 0 else 'Done.'}"),
            1,
        ]
        choice = {
            "token_ids": tokens,
            "logprobs": {"token_logprobs": [-1] * len(tokens)},
            "finish_reason": "stop",
        }
        return Raw(200, {"choices": [choice]})

    tasks = HarborSuite(make_task(tmp_path / "task"), image=rootfs).examples()
    advisor = sp.ScriptedModel([json.dumps({"call": 1, "reply": 'bash {"command": "echo 42 > answer"}'})])
    with ModelServer(script) as server:
        monkeypatch.setenv("VLLM_BASE_URL", server.url)
        async with sp.open(project, model=f"vllm:{folder}") as root:
            sampler = Sampler(
                root, prompted_agent(), roots=1, branches=2, choose="model", model=advisor, suggest=True
            )
            if not is_readable:
                with pytest.raises(
                    sp.ModelError, match=f"template of vllm:{folder} writes tool calls in a form"
                ):
                    await sampler.sample(tasks)
                return
            assert (await sampler.evaluate(tasks)).mean_reward == 1
            rollouts = (await sampler.sample(tasks)).rollouts
    assert [each.reward for each in rollouts] == [0, 1, 0]
    assert tokenizer.decode(rollouts[1].turns[0].sampled) == f"</think>\n\n{right}</s>"


FORGETFUL = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip() if DROPS else m.content }}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.mark.parametrize("drops", [True, False])
async def test_earlier_thinking_stays_in_the_prompt_only_if_the_template_keeps_it(
    project, tmp_path, monkeypatch, drops
):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder := make_model(tmp_path / "model"))
    tokenizer.chat_template = FORGETFUL.replace("DROPS", str(drops))
    tokenizer.save_pretrained(folder)
    tokens = [*tokenizer.encode("<think>Hm.</think>Yes."), 1]
    choice = {
        "token_ids": tokens,
        "logprobs": {"token_logprobs": [-1] * len(tokens)},
        "finish_reason": "stop",
    }
    with ModelServer(lambda _: Raw(200, {"choices": [choice]})) as server:
        monkeypatch.setenv("VLLM_BASE_URL", server.url)
        async with sp.open(project, model=f"vllm:{folder}") as root:
            batch = await Sampler(root, chat, roots=1, branches=0).sample(letters("a"))
    sent, sequences = [each["prompt"] for each in server.requests[1:]], batch.sequences()
    assert [turn.prompt for turn in batch.trees[0].root.turns] == sent
    assert [tokenizer.decode(sent[-1]).count(text) for text in ("Hm.", "Yes.")] == [0 if drops else 2, 2]
    assert len(sequences) == (3 if drops else 1)
    assert [t for each in sequences for t, m in zip(each.tokens, each.mask, strict=True) if m] == tokens * 3
