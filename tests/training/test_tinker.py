"""Training through the real Tinker SDK, against a stand-in. test_skyrl.py does so against a real server."""

import json
import threading
from array import array
from random import Random

import pytest
from helpers import write
from tiny import chat, letters, make_model

import shepherd as sp
from shepherd.cli.main import main
from shepherd.meta.treerl import Sampler
from shepherd.training import Settings, train

pytest.importorskip("tinker")
UPPER, LOWER, END = 38, 12, 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return f"tinker:{make_model(tmp_path_factory.mktemp('model'))}"


def say(steps, request):
    """A digit that tells the weights' steps, and then a letter in either case."""
    return [2 + steps, Random(request["sampling_params"].get("seed", 0)).choice([UPPER, LOWER]), END]


@pytest.fixture
def service(monkeypatch, no_outside_settings):
    from tinker_server import TinkerServer

    with TinkerServer(say) as server:
        monkeypatch.setenv("TINKER_BASE_URL", server.url)
        monkeypatch.setenv("TINKER_TELEMETRY", "0")
        yield server


def column(datum, name, kind):
    return array(kind, datum.loss_fn_inputs[name].dense).tolist()


def trained_on(batch):
    """The steps that the weights had had which sampled this batch."""
    pairs = (
        zip(column(d, "target_tokens", "q"), column(d, "advantages", "f"), strict=True) for d in batch.data
    )
    return {token - 2 for own in pairs for token, advantage in own if advantage and 2 <= token < LOWER}


@pytest.mark.parametrize("is_skyrl", [False, True])
async def test_sampling_overlaps_training_and_a_run_is_carried_on_from_its_checkpoint(
    model, service, tmp_path, is_skyrl
):
    async def run(steps):
        settings = Settings(steps=steps, roots=3, branches=1, choose="uniform", clip=0.25, parquet=True)
        return await train(model, chat, letters("a", "b"), tmp_path / "run", settings, held_out=letters("c"))

    # The second batch and the first optimiser step wait for each other, so neither can simply be over first.
    def noticing(steps, request):
        if (tmp_path / "run/batches/000001.parquet").exists() and step_begun.wait(30):
            sampled_meanwhile.set()
        return say(steps, request)

    def stepping():
        step_begun.set()
        overlapped.append(sampled_meanwhile.wait(30))

    step_begun, sampled_meanwhile, overlapped = threading.Event(), threading.Event(), []
    service.say, service.before_step = noticing, stepping
    service.is_skyrl = is_skyrl
    await run(3)
    history = await run(4)
    assert overlapped == [True] * 4
    assert [trained_on(batch) for batch in service.batches] == [{0}, {0}, {1}, {3}]
    assert [each["step"] for each in history] == [0, 1, 2, 3, 4] and "held_out" in history[-1]

    from pyarrow import parquet

    rows = parquet.read_table(tmp_path / "run/batches/000004.parquet").to_pylist()
    mean = sum(sum(row["advantages"]) for row in rows) / sum(sum(row["mask"]) for row in rows)
    last = service.batches[-1]
    assert history[-1]["loss"] == pytest.approx(-mean, abs=1e-6) and last.loss_fn == "ppo"
    assert max(map(abs, column(last.data[0], "advantages", "f"))) < 0.1

    saved = json.loads((tmp_path / "run/latest/tinker.json").read_text())
    assert service.checkpoints == {saved["state"]: 4, saved["model"].partition("@")[2]: 4}
    async with sp.open(tmp_path / "run/rollouts", model=saved["model"]) as scope:
        assert (await scope.run(chat, "Hi."))[0] == "4"


def test_the_command_names_the_trained_model_and_refuses_what_a_server_cannot_do(
    model, service, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    words = [
        "train",
        "terminal:4",
        *["--steps", "1", "--roots", "2", "--flat", "--test-count", "1", "-o", "run"],
    ]
    assert main([*words, "--model", model]) == 0
    (weights,) = set(service.sampled_from)
    assert f"The trained model is {model}@{weights}." in capsys.readouterr().err
    for flags, cause in [
        (["--model", model, "--temperature", "0.7"], "at temperature 1"),
        (["--model", f"{model}@tinker://1/sampler_weights/a"], "cannot be trained further"),
        (["--model", "hf:any", "--ray", "127.0.0.1:1"], "other nodes cannot sample from it"),
        (["--model", model, "--credit", "value"], "has credit 'siblings', not 'value'"),
    ]:
        assert main([*words, *flags]) != 0
        assert cause in capsys.readouterr().err

    # A run of release 0.1.0 names no credit, and goes on with the paper's.
    file = tmp_path / "run" / "latest" / "run.json"
    saved = json.loads(file.read_text())
    del saved["terms"]["credit"]
    file.write_text(json.dumps(saved))
    assert main([*words, "--model", model, "--steps", "2"]) == 0
    assert json.loads(file.read_text())["terms"]["credit"] == "paper"


async def test_an_outage_is_waited_out_and_then_raised(model, service, project, monkeypatch):
    def going_down(steps, request):
        service.is_down = True
        service.say = say
        if seconds:
            threading.Timer(seconds, setattr, (service, "is_down", False)).start()
        return say(steps, request)

    monkeypatch.setattr("shepherd.models.tinker_service._CHECK_SECONDS", 0.05)
    monkeypatch.setenv("TINKER_API_KEY", "tml-a-secret-key")
    async with sp.open(project, model=model) as root:
        sampler = Sampler(root, chat, roots=2, branches=0)
        service.say, seconds = going_down, 0.3
        assert [len(each.turns) for each in (await sampler.sample(letters("a"))).rollouts] == [3, 3]
        assert service.say is say
        with pytest.raises(sp.ModelError, match=r"refused a request.*Not found"):
            await sampler.sample(letters("a"), policy=f"{model}@tinker://1/sampler_weights/gone")

    (settings := project / "models.toml").write_text("[tinker]\nwait = 0.2\n")
    monkeypatch.setenv("SHEPHERD_MODELS", str(settings))
    async with sp.open(project, model=model) as root:
        service.say, seconds = going_down, None
        with pytest.raises(sp.ModelError, match=f"server at {service.url} cannot be reached"):
            await root.run(chat, "Hi.")
        service.is_down = False


async def test_a_server_that_looks_healthy_and_fails_each_sample_is_given_up(
    model, service, project, monkeypatch
):
    service.failing = {"retrieve_future"}
    (settings := project / "models.toml").write_text("[tinker]\nwait = 0.3\n")
    monkeypatch.setenv("SHEPHERD_MODELS", str(settings))
    async with sp.open(project, model=model) as root:
        with pytest.raises(sp.ModelError, match="No progress made"):
            await root.run(chat, "Hi.")


async def test_a_server_that_goes_down_in_an_update_is_given_up(model, service, tmp_path, monkeypatch):
    def going_down():
        service.is_down = True
        raise ConnectionResetError

    monkeypatch.setattr("shepherd.models.tinker_service._CHECK_SECONDS", 0.05)
    monkeypatch.setenv("SHEPHERD_MODELS", str(write(tmp_path / "models.toml", "[tinker]\nwait = 1\n")))
    service.before_step = going_down
    with pytest.raises(sp.ModelError, match="it answered 503"):
        await train(model, chat, letters("a", "b"), tmp_path / "run", Settings(steps=1, roots=6, branches=0))
