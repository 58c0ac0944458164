"""A failure of a provider, a verifier or the machine is an error, and never a score. The agents are scripted."""

import json

import pytest
from faults import KILLABLE, Faults
from helpers import call, cli, json_value, seeds
from model_server import fault
from roots import layer, make_archive, make_task

import shepherd as sp
from shepherd.meta import Edit, compress, optimize
from shepherd.meta.intervals import compare
from shepherd.meta.mishaps import Unscorable
from shepherd.suites import HarborSuite, Report, Trial, evaluate

pytestmark = pytest.mark.usefixtures("owners")

ZERO = "echo 0 > /logs/verifier/reward.txt"


@pytest.fixture
def score(project, rootfs):
    async def score(agent, image=rootfs, **options):
        return await evaluate(HarborSuite(project / "tasks", image=image), agent, path=project, **options)

    return score


async def test_a_verifier_that_could_not_run_gives_an_error_and_one_that_could_gives_a_zero(project, score):
    tasks = {
        "killed": f"sh -c 'kill -9 $$'; {ZERO}",
        "no-network": f"echo > /dev/tcp/192.0.2.1/80; {ZERO}",
        "no-pytest": f"pytest; {ZERO}",
        "own-fault": "bin/made; echo $((!$?)) > /logs/verifier/reward.txt; made",
    }
    for name, test in tasks.items():
        make_task(project / "tasks" / name, test=test, solve="mkdir bin; ln -s /bin/env bin/made")
    killed, offline, lacking, own = (await score("nop")).trials
    assert "cut short" in killed.error and "Killed" in killed.error
    assert "Network is unreachable" in offline.error and "--allow" in offline.error
    assert (
        "reference solution of no-pytest fails too" in lacking.error
        and "pytest: command not found" in lacking.error
    )
    assert (own.reward, own.error) == (0, None)


async def test_a_host_that_is_not_allowed_and_a_network_that_is_off_are_named(project, score):
    ask = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; "
    ask += r'printf "CONNECT files.test:443 HTTP/1.1\r\nHost: x\r\n\r\n" >&3'
    make_task(project / "tasks/a", test=f"{ask}; read -u 3; {ZERO}\nfalse && curl https://files.test")
    with pytest.warns(UserWarning, match="connection was refused"):
        [trial] = (await score("nop", allow=["localhost:9"])).trials
    assert "files.test:443 is not an allowed host" in trial.error
    with pytest.warns(UserWarning, match="network is off, and 1 of the 1 tasks expect it"):
        await score("nop")


@sp.task
async def careless(instruction: str) -> None:
    """It takes a failed call for an empty answer, unless it is told to ask again."""
    for _ in range(2 if "again" in instruction else 1):
        try:
            await sp.sh(f"echo {await sp.ask(instruction)} > answer")
            return
        except sp.ModelError:
            continue


async def test_an_outage_that_the_agent_swallows_is_an_error_unless_it_asks_again(project, score):
    def flaky(request):
        if (text := request.messages[-1].content) not in failed:
            failed.add(text)
            raise sp.ModelError("It is overloaded.")
        return "42"

    failed = set()
    make_task(project / "tasks/again", instruction="Ask again.")
    make_task(project / "tasks/once", instruction="Ask once.")
    again, once = (await score(careless, model=sp.ScriptedModel(flaky))).trials
    assert again.reward == 1 and "It is overloaded." in once.error
    assert (await score(careless, model=sp.ScriptedModel(flaky))).rewards == [1, 1]


async def test_time_that_runs_out_during_an_outage_is_no_score(project, score, server, root):
    server.script = ["Hello."]
    await root.run(ask.options(model="openai:test"))  # Loading the SDK must not use up the time below.
    server.script = lambda body: fault(429, retry_after=20)
    with pytest.raises(sp.ModelError, match=r"time ran out while openai:test answered 429"):
        await root.run(ask.options(model="openai:test", timeout=1.5))
    make_task(project / "tasks/a", toml="[agent]\ntimeout_sec = 2")
    [trial] = (await score(None, model="openai:test")).trials
    assert trial.reward is None and "429" in trial.error


@sp.task
async def ask() -> str:
    return await sp.ask("Hello?")


async def test_the_entry_point_runs_as_in_harbor(project, score, rootfs, tmp_path):
    def image(name, script):
        files = layer(("start.sh", f"#!/bin/bash\n{script}\n", {"mode": 0o755}))
        return make_archive(tmp_path / name, [layer(root=rootfs), files], Entrypoint=["/start.sh"])

    serve = 'mkdir -p /app; (until [ -e /app/ask ]; do sleep 0.01; done; echo 42 > /app/answer) & exec "$@"'
    make_task(project / "tasks/a", solve="touch ask; until [ -s answer ]; do sleep 0.01; done")
    assert (await score("oracle", image("good.tar", serve))).rewards == [1]
    [trial] = (await score("oracle", image("bad.tar", "echo no database; exit 3"))).trials
    assert "entry point, /start.sh, failed. no database" in trial.error


def test_a_result_says_how_it_was_made_and_compares_with_another(project, rootfs):
    for name in "abc":
        make_task(project / "tasks" / name)
    common = ["eval", "harbor", "tasks", "--image", rootfs, "--agent"]
    idle = json_value(project, *common, "nop")
    (project.parent / "idle.json").write_text(json.dumps(idle), encoding="utf-16")  # As PowerShell saves it.
    oracle = json_value(project, *common, "oracle", "--against", project.parent / "idle.json")
    assert (
        oracle["against"] | {"name": idle["name"], "difference": 1, "p": 0.25, "count": 3}
        == oracle["against"]
    )
    assert oracle["provenance"]["data"] == idle["provenance"]["data"] and len(idle["provenance"]["data"]) == 3
    assert {"python", "shepherd-substrate"} <= oracle["provenance"]["versions"].keys()
    assert (
        "Cannot read the result README"
        in cli(project, *common, "nop", "--against", "README", status=1).stderr
    )


async def test_provenance_has_the_model_the_seed_and_a_digest_that_follows_the_data(project, score):
    made, agent, model = [], careless.options(seed=7), sp.ScriptedModel(lambda request: "42", name="own")
    for instruction in ("One.", "Two."):
        make_task(project / "tasks/a", instruction=instruction)
        made.append((await score(agent, model=model)).provenance)
    assert (made[0]["model"], made[0]["agent"]["options"]) == ("own", {"seed": 7})
    assert made[0]["data"] != made[1]["data"] and made[0]["agent"] == made[1]["agent"]


def test_the_paired_test_agrees_with_the_sign_test_and_leaves_errors_out():
    def report(*rewards):
        return Report("r", [Trial(str(n), 1, reward=each) for n, each in enumerate(rewards)])

    found = report(*[1] * 8, 0, 1, 1).compare(report(*[0] * 8, 1, 1, None))
    assert (found.difference, found.count, found.left_out) == (0.7, 10, 1)
    assert found.p == 2 * (1 + 9) / 2**9 and found.interval == pytest.approx((0.217, 1.183), abs=1e-3)
    assert compare([[1]] * 15 + [[-1]] * 5).p == pytest.approx(0.0414, abs=0.005)
    with pytest.raises(sp.InvalidValue, match="no scored example in common"):
        report(1).compare(report(None))


FLOW = """\
import shepherd as sp

@sp.task
async def flow(instruction: str) -> None:
    try:
        await sp.sh(f"echo {await sp.ask(instruction)} > answer")
    except sp.ModelError:
        pass
"""


def last_number(request):
    return request.messages[-1].content.split()[-1]


@pytest.mark.parametrize("seed", seeds(1, 20))
async def test_random_faults_change_no_score_of_an_evaluation(project, score, monkeypatch, seed):
    faults = Faults(seed, monkeypatch)
    for number in range(8):
        make_task(project / f"tasks/{number}", test=KILLABLE, instruction=f"Write {42 - number // 6}")
    clean, faults.rate, errors = [1] * 6 + [0] * 2, 0.3, 0
    while (report := await score(careless, model=faults.model(last_number), executor=sp.Executor(1))).errors:
        assert all(trial.reward in (None, reward) for trial, reward in zip(report.trials, clean, strict=True))
        errors, faults.rate = errors + len(report.errors), faults.rate * 0.7
    assert report.rewards == clean and errors and faults.met


@pytest.mark.parametrize("seed", seeds(1, 20))
async def test_random_faults_change_no_score_of_a_search(project, rootfs, tmp_path, monkeypatch, seed):
    async def proposer(evidence):
        return Edit(0, FLOW.replace("ask(instruction)", "ask(instruction + ' 42')"), "Say it.")

    faults = Faults(seed, monkeypatch)
    for number, last in enumerate((42, 41, 41, 41)):
        make_task(tmp_path / f"tasks/{number}", test=KILLABLE, instruction=f"Write {last}")
    *train, dev, test = HarborSuite(tmp_path / "tasks", image=rootfs).examples()
    given = {"train": train, "dev": [dev], "test": [test], "proposer": proposer, "executor": sp.Executor(1)}
    async with sp.open(project, model=faults.model(last_number)) as root:
        report = await faults.until_done(
            lambda: optimize(root, sp.load_task(FLOW, "flow"), **given, max_candidates=1)
        )
    assert [(run.candidate, run.score, run.error) for run in report.runs] == [
        *((0, score, "") for score in (1, 0, 0, 0)),
        *[(1, 1, "")] * 4,
    ]
    assert faults.met


@pytest.mark.parametrize("seed", seeds(1, 20))
async def test_a_harbor_trial_is_compressed_by_its_own_tests_whatever_fails(
    project, rootfs, monkeypatch, seed
):
    def agent(request):
        way = (
            ["echo 42 > answer"] if "Hurry." in str(request.messages) else ["ls", "ls /", "echo 42 > answer"]
        )
        return call("bash", command=way[request.turn]) if request.turn < len(way) else "Done."

    faults = Faults(seed, monkeypatch)
    suite, model = HarborSuite(make_task(project / "task", test=KILLABLE), image=rootfs), faults.model(agent)
    [trial] = (await evaluate(suite, model=model, path=project)).trials
    advisor = faults.model(lambda request: '{"call": 1, "hint": "Hurry."}')
    async with sp.open(project, branch=trial.branch, model=model) as scope:
        report = await faults.until_done(lambda: compress(scope, suite.examples()[0], model=advisor))
    assert (report.calls_before, report.calls_after, len(report.attempts)) == (4, 2, 1)


async def test_a_check_that_is_killed_rejects_no_shortcut(root):
    await root.run(ask.options(model=sp.ScriptedModel(["Hello."])))
    with pytest.raises(Unscorable, match="cut short"):
        await compress(root, "kill -9 $$")
