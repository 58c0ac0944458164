"""Harbor tasks, through `shepherd eval` and through the interface."""

import json
import os
import signal
import subprocess

import pytest
from helpers import SHEPHERD, call, cli, json_value, out, wait_until, write
from model_server import ModelServer
from roots import make_task

import shepherd as sp
from shepherd.suites import HarborSuite, Report, SuiteError, Trial, evaluate

pytestmark = pytest.mark.usefixtures("owners")


@sp.task
async def solver(instruction: str) -> str:
    """Do it."""


@pytest.fixture
def tasks(project):
    return project / "tasks"


@pytest.fixture
def score(project, tasks, rootfs):
    async def score(agent, **options):
        return await evaluate(HarborSuite(tasks, image=rootfs), agent, path=project, **options)

    return score


def test_the_oracle_passes_and_nop_fails_and_each_trial_is_a_branch(project, tasks, rootfs):
    make_task(tasks / "one")
    make_task(
        tasks / "group/two",
        test="""echo '{"a": 1, "b": '$(test -e answer; echo $((!$?)))} > /logs/verifier/reward.json""",
    )
    common = ["eval", "harbor", "tasks", "--image", rootfs, "--agent"]
    oracle = json_value(project, *common, "oracle", "-k", 2, "-j", 3)
    assert (oracle["mean_reward"], oracle["trials"], oracle["errors"]) == (1, 4, 0)
    assert [each["name"] for each in oracle["examples"]] == ["group/two", "one"]
    branches = [each["branch"] for each in oracle["results"]]
    assert sorted(each["name"] for each in json_value(project, "ls")) == sorted(branches)
    assert cli(project, "exec", branches[0], "--", "cat answer; test ! -e /tests").stdout == "42\n"
    table = cli(project, *common, "nop")
    assert [line.split()[:4] for line in table.stdout.splitlines()[1:4]] == [
        ["group/two", "1", "0", "0.500"],
        ["one", "1", "0", "0.000"],
        ["all", "2", "0", "0.250"],
    ]
    assert "95% INTERVAL" in table.stdout and "[2/2]" in table.stderr


def test_a_bad_task_is_an_error_and_stops_no_other(project, tasks, rootfs):
    causes = {
        "syntax": ({"toml": "[agent"}, "syntax/task.toml is malformed"),
        "type": ({"toml": '[agent]\ntimeout_sec = "soon"'}, "agent.timeout_sec"),
        "gpu": ({"toml": "[environment]\ngpus = 1"}, "asks for an accelerator"),
        "image": ({"toml": '[environment]\ndocker_image = "absent:1"'}, "absent:1 is no file here"),
        "home": ({"toml": '[environment]\ndocker_image = "/"'}, "holds your home directory"),
        "silent": ({"test": "echo no pytest here"}, "no pytest here"),
        "nan": ({"test": "echo nan > /logs/verifier/reward.txt"}, "holds 'nan"),
        "empty": ({"test": "touch /logs/verifier/reward.json"}, "reward.json holds ''"),
        "slow": ({"test": "sleep 60", "toml": "[verifier]\ntimeout_sec = 0.2"}, "did not end in 0.2 s"),
        "blank": ({"instruction": "<!-- canary -->\n"}, "instruction.md is empty"),
        "key": ({"toml": '[verifier.env]\nJUDGE_KEY = "${JUDGE_KEY}"'}, "pass it with -e JUDGE_KEY"),
        "good": ({}, None),
    }
    for name, (parts, _) in causes.items():
        make_task(tasks / name, **parts)
        if "[environment]" not in (text := (tasks / name / "task.toml").read_text()):
            write(
                tasks / name / "task.toml", f'{text}\n[environment]\ndocker_image = "base"\nworkdir = "/app"'
            )
    options = ["--agent", "oracle", "--image-map", f"base={rootfs}"]
    summary = json_value(
        project, "eval", "harbor", tasks, *options, env={"JUDGE_KEY": "k", "PATH": str(tasks)}
    )
    assert (summary["mean_reward"], summary["trials"], summary["errors"]) == (1, len(causes), len(causes) - 1)
    for trial in summary["results"]:
        cause = causes[trial["example"]][1]
        assert cause in trial["error"] and trial["reward"] is None if cause else trial["error"] is None, trial
    assert json_value(project, "eval", "harbor", tasks / "syntax", *options, status=1)["mean_reward"] is None
    assert "no Harbor task" in cli(project, "eval", "harbor", "src", *options, status=1).stderr


async def test_the_agent_can_neither_see_the_tests_nor_forge_a_reward(tasks, score, project):
    make_task(
        tasks / "one",
        instruction="<!-- canary GUID 1 -->\n\nWrite 42.",
        test="source /tests/*.rc; cat /app/answer",
    )
    make_task(tasks / "two")
    cheat = (
        "ls -d /tests /solution; echo 1 > /logs/verifier/reward.txt; mkdir /tests; "
        "echo 'echo 1 > /logs/verifier/reward.txt' > /tests/planted.rc; export BASH_ENV=/tests/planted.rc; "
        "mkdir /fake; echo 'echo 42' > /fake/cat; chmod +x /fake/cat; export PATH=/fake:$PATH"
    )
    model = sp.ScriptedModel(lambda request: "Done." if request.turn else call("bash", command=cheat))
    one, two = (await score(solver, model=model)).trials
    assert "gave no reward" in one.error and two.reward == 0
    with sp.Store(project) as store:
        said = " ".join(message.content for message in store.messages(one.branch))
    assert said.count("No such file") == 2 and "Write 42." in said and "canary" not in said


async def test_any_step_is_scored_without_disturbing_the_run(project, tasks, rootfs):
    [example] = HarborSuite(make_task(tasks / "one"), image=rootfs).examples()
    async with sp.open(None, image=example.image, store=project / ".shepherd") as scope:
        await example.setup(scope)
        await out(scope, "echo 42 > answer")
        solved = scope.head
        await out(scope, "echo 41 > answer; sleep 600 &")
        head = scope.head
        assert [(await example.verify(scope, at)).reward for at in (solved, None)] == [1, 0]
        assert scope.head.seq == head.seq
        await out(scope, "test ! -e /tests")
        assert "process.restart" not in [commit.event.kind for commit in scope.log()]
    async with sp.open(project) as plain:
        with pytest.raises(SuiteError, match="needs its image"):
            await example.setup(plain)


async def test_the_settings_of_a_task_are_honoured(project, tasks, score):
    toml = """
        [agent]
        user = "ann"
        [verifier.env]
        WANTED = "${GIVEN:-it's unset}"
        JUDGE_KEY = "${JUDGE_KEY}"
        [environment]
        workdir = "/srv/work"
        allow_internet = false
        env = { SHARED = "a 'b' $c" }
        healthcheck = { command = "test -e /tmp/warm || ! touch /tmp/warm", interval_sec = 0 }
        """
    test = "echo $(id -un) $PWD $WANTED $SHARED ${#JUDGE_KEY} $(cat seen input); echo 1 > /logs/verifier/reward.txt"
    task = make_task(tasks / "one", toml=toml, test=test)
    (task / "environment/Dockerfile").rename(task / "environment/input")

    @sp.task
    async def agent(instruction: str) -> None:
        await out(
            sp.current(),
            "echo $(id -un) $SHARED $(cat /proc/net/dev | while read a _; do echo $a; done) > seen",
        )

    [trial] = (await score(agent, env={"JUDGE_KEY": "sk-precious"}, network="host")).trials
    with sp.Store(project) as store:
        output = store.annotations(trial.branch)["verifier_output"]
    assert (
        output
        == "root /srv/work it's unset a 'b' $c 11 ann a 'b' $c Inter-| face lo: FROM debian:12 WORKDIR /app\n"
    )
    with sp.Store(project) as store:
        keys = [key for (key,) in store.graph.database.rows("SELECT id FROM objects")]
        assert not any(b"sk-precious" in store.graph.objects.get(key) for key in keys)


async def test_a_limit_is_scored_and_a_crash_is_not(tasks, score):
    for name in ("turns", "time", "crash"):
        make_task(tasks / name, instruction=name, toml="[agent]\ntimeout_sec = 1.5" if name == "time" else "")

    @sp.task
    async def agent(instruction: str) -> str:
        await sp.sh("echo 42 > answer")
        if instruction == "crash":
            raise KeyError("oops")
        await sp.sh("sleep 600" if instruction == "time" else "true")
        fork = await sp.current().fork()
        return await fork.run(solver.options(max_turns=2), instruction)

    report = await score(agent, model=sp.ScriptedModel(lambda request: call("bash", command="true")))
    crash, time, turns = report.trials
    assert (crash.reward, crash.error) == (None, "KeyError: 'oops'")
    assert (time.reward, time.stopped) == (1, "It ran out of its 1.5 s.")
    assert turns.reward == 1 and "turns" in turns.stopped
    assert turns.usage.calls == 2  # Those of its fork.


async def test_a_changed_task_runs_again_and_its_old_trial_is_kept(project, tasks, score):
    for name in ("one", "two"):
        make_task(tasks / name)
    first = await score("oracle")
    write(tasks / "two/solution/solve.sh", "#!/bin/bash\necho 41 > answer")
    second = await score("oracle")
    assert second.trials[0] == first.trials[0] and second.rewards == [1]
    assert "reference solution scores 0" in second.trials[1].error
    with sp.Store(project) as store:
        assert len(store.branches()) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_evaluation_goes_on_where_it_was(project, tasks, rootfs, tmp_path, number):
    for name in "abc":
        make_task(tasks / name, instruction=name)
    agent = """
        import asyncio, os, pathlib
        import shepherd as sp

        @sp.task
        async def agent(instruction: str) -> None:
            await sp.sh(f"echo {await sp.ask(instruction)} > answer")
            if instruction == "b" and "HANG" in os.environ:
                pathlib.Path(os.environ["HANG"]).touch()
                await asyncio.sleep(600)
        """
    write(project / "agent.py", agent)
    words = [
        "eval",
        "harbor",
        "tasks",
        "--image",
        str(rootfs),
        "--agent",
        "agent.py:agent",
        "-j1",
        "--model=openai:m",
    ]
    asked = []
    with ModelServer(lambda body: asked.append(body["messages"][-1]["content"]) or "42") as server:
        env = {**os.environ, **server.env, "HANG": str(tmp_path / "hung")}
        with subprocess.Popen(
            [*SHEPHERD, *words], cwd=project, env=env, stderr=subprocess.PIPE, text=True
        ) as first:
            wait_until((tmp_path / "hung").exists)
            if number == signal.SIGINT:
                assert "is running already" in cli(project, *words, env=server.env, status=1).stderr
            first.send_signal(number)
            assert ("Run the same command" in first.communicate()[1]) == (number == signal.SIGINT)
        done = cli(project, *words, "--json", env=server.env)
    summary = json.loads(done.stdout)
    assert (summary["mean_reward"], summary["trials"], summary["usage"]["calls"]) == (1, 3, 3)
    assert asked == ["a", "b", "c"] and done.stderr.count("from an earlier run") == 1
    assert len(json_value(project, "ls")) == 3


def test_intervals_are_wilsons_and_repeats_of_a_task_count_for_less():
    def interval(*groups):
        trials = [
            Trial(str(n), k, reward=each) for n, group in enumerate(groups) for k, each in enumerate(group)
        ]
        return Report("", [*trials, Trial("broken", 1, error="no reward")]).interval

    assert interval(*[[1]] * 8, *[[0]] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert interval(*[[1] * 5] * 8, *[[0] * 5] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert interval(*[[1, 1, 1, 1, 0]] * 9, [1, 1, 1, 0, 1]) == pytest.approx((0.6696, 0.8876), abs=1e-4)
    assert interval([2], [4]) == pytest.approx((1.04, 4.96), abs=1e-2)
    assert interval() is None
