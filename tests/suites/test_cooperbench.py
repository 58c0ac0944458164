"""CooperBench's layout and rule, on a small repository of our own. The agents are scripted."""

import asyncio
import json
import shutil
import subprocess

import pytest
from faults import Faults
from helpers import call, cli, git, json_value, make_repository, seeds, write
from model_server import fault
from roots import add_programs

import shepherd as sp
from shepherd.suites import CooperSuite, evaluate
from shepherd.suites.cooperbench.scoring import without_tests

pytestmark = pytest.mark.usefixtures("owners")

RUNNER = """\
    set -e
    bash -c '[ -z "$KILL" ] || kill -9 $$'
    git apply /patches/$2
    git apply /patches/$1
    source lib.sh
    if (source tests/test_feature.sh); then echo "1 passed"; else echo "1 failed"; exit 1; fi
    """
LIBRARY = "first() { :; }\n" + "# filler\n" * 8 + "last() { :; }\n"
# Features 1 and 2 both add a function at the end, and so conflict. Feature 3 adds one at the start.
FEATURES = {
    1: "echo 'f1() { :; }' >> lib.sh",
    2: "echo 'f2() { :; }' >> lib.sh",
    3: "sed -i '1i f3() { :; }' lib.sh",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory, rootfs):
    """A data set of one task, and its image."""
    top = tmp_path_factory.mktemp("cooperbench")
    image, task = shutil.copytree(rootfs, top / "image", symlinks=True), top / "dataset/shell_task/task7"
    add_programs(image, ["git", "sed"])
    write(image / "usr/local/bin/runner.sh", RUNNER)
    make_repository(repository := write(image / "workspace/repo/lib.sh", LIBRARY).parent)

    def patch(command):
        subprocess.run(["bash", "-ec", f"{command}; git add -A"], cwd=repository, check=True)
        text = git(repository, "diff", "--cached").stdout
        git(repository, "reset", "--hard")
        return text.encode()

    for number, command in FEATURES.items():
        directory = write(task / f"feature{number}/feature.md", f"Add f{number}.").parent
        (directory / "feature.patch").write_bytes(patch(command))
        (directory / "tests.patch").write_bytes(patch(f"mkdir tests; echo f{number} > tests/test_feature.sh"))
    (task / "combined.patch").write_bytes(patch("; ".join(FEATURES.values())))
    merges = [{"repo": "shell_task", "task_id": 7, "f1": 1, "f2": n, "has_conflict": n == 2} for n in (2, 3)]
    write(top / "dataset/gold_conflict_report.json", json.dumps({"all_results": merges}))
    write(
        top / "dataset/subsets/lite.json",
        '{"tasks": [{"repo": "shell_task", "task_id": 7, "pairs": [[1, 3], [1, 9]]}]}',
    )
    return top


async def engineer(request):
    """Does each feature that it is asked for. Told that the end of the file is taken, it uses the middle."""
    prompt, said = request.messages[1].content, " ".join(message.content for message in request.messages[2:])
    wanted = [number for number in FEATURES if f"Add f{number}." in prompt]
    talks = any(tool.name == "send_message" for tool in request.tools)
    await asyncio.sleep(0.3 * (wanted == [2]))
    if request.turn == 0:
        return (
            call("send_message", text="I take the end.")
            if talks and wanted == [1]
            else call("bash", command="ls")
        )
    if request.turn > 1:
        return "Done."
    commands = (
        ["sed -i '4a f2() { :; }' lib.sh"] if "I take the end." in said else [FEATURES[n] for n in wanted]
    )
    return call("bash", command="; ".join([*commands, "mkdir -p tests; echo true > tests/test_feature.sh"]))


@pytest.mark.parametrize(
    ("setting", "reward", "merge", "actions"),
    [
        ("solo", 1, None, []),
        ("parallel", 0, "conflicts", []),
        ("coop", 1, "clean", []),
        ("supervised", 1, "identical", ["handoff"]),
    ],
)
async def test_each_setting_on_a_conflicting_pair(project, data, setting, reward, merge, actions):
    suite = CooperSuite(data, setting, pairs="conflicting", image=data / "image")
    [trial] = (await evaluate(suite, model=sp.ScriptedModel(engineer), path=project)).trials
    assert (trial.error, trial.reward, trial.example) == (None, reward, "shell_task/7/1+2")
    assert (trial.details.get("merge"), trial.details["actions"], trial.details["rule"]) == (
        merge,
        actions,
        "0.0.29",
    )
    assert trial.usage.calls >= 3 and trial.seconds > 0


@pytest.mark.parametrize("seed", seeds(1, 20))
async def test_random_faults_change_no_score(project, data, monkeypatch, seed):
    setting, clean = [("supervised", 1), ("coop", 1), ("parallel", 0), ("solo", 1)][seed % 4]
    suite = CooperSuite(data, setting, pairs="conflicting", image=data / "image")
    faults = Faults(seed, monkeypatch)
    model, faults.rate = faults.model(engineer), 0.5
    while (report := await evaluate(suite, model=model, path=project)).errors:
        faults.rate *= 0.5
    assert report.rewards == [clean] and faults.met


def test_the_two_rules_differ_on_a_conflict(project, data):
    common = [
        "eval",
        "cooperbench",
        data,
        "--agent",
        "oracle",
        "--image-map",
        f"*/cooperbench-shell:task7={data}/image",
    ]
    newer = json_value(project, *common, "--setting", "parallel")
    assert [each["reward"] for each in newer["results"]] == [0, 1, 1] and newer["rule"] == "0.0.29"
    assert (
        newer["results"][0]["details"] | {"feature1": True, "feature2": False}
        == newer["results"][0]["details"]
    )
    older = json_value(project, *common, "--setting", "parallel", "--rule", "0.0.14", "--only", "*/1+2")
    assert (older["pass_rate"], older["trials"], older["rule"]) == (1, 1, "0.0.14")
    shown = cli(project, *common, "--setting", "solo", "--setting", "coop", "--pairs", "lite").stdout
    assert [line.split()[:4] for line in shown.splitlines()[1:3]] == [
        [each, "2", "1", "1.000"] for each in ("solo", "coop")
    ]
    assert "HANDOFF" in shown and "feature9/feature.md" in shown and "rule of CooperBench 0.0.29" in shown
    assert "subsets/most.json" in cli(project, *common, "--pairs", "most", status=1).stderr


async def test_a_broken_environment_and_an_outage_are_errors(project, data, tmp_path):
    broken = shutil.copytree(data / "image", tmp_path / "broken", symlinks=True)
    write(broken / "usr/local/bin/runner.sh", "echo pip found no network; exit 1")
    [trial] = (
        await evaluate(CooperSuite(data, "solo", pairs="conflicting", image=broken), "oracle", path=project)
    ).trials
    assert "environment is broken" in trial.error and "pip found no network" in trial.error
    suite = CooperSuite(data, pairs="conflicting", image=data / "image")
    [idle] = (await evaluate(suite, "nop", path=project)).trials
    [cut] = (await evaluate(suite, model=sp.ScriptedModel([]), path=project)).trials
    [again] = (await evaluate(suite, model=sp.ScriptedModel(engineer), path=project)).trials
    assert idle.reward == 0 and "ModelError" in cut.error
    assert again.reward == 1 and again.branch == f"{cut.branch}.2"


@pytest.mark.parametrize(
    ("path", "older", "newer"),
    [
        ("src/a.py", 1, 1),
        ("tests/a.py", 0, 0),
        ("test_a.py", 0, 0),
        ("a_test.go", 1, 0),
        ("src/a.spec.ts", 1, 0),
    ],
)
def test_test_files_are_left_out_as_each_rule_says(path, older, newer):
    patch = f"diff --git a/{path} b/{path}\n+line\n"
    assert [without_tests(patch, rule) for rule in ("0.0.14", "0.0.29")] == [patch * older, patch * newer]


async def test_tests_that_fail_for_want_of_a_compiler_are_an_error(project, data, tmp_path):
    broken = shutil.copytree(data / "image", tmp_path / "broken", symlinks=True)
    write(broken / "usr/local/bin/runner.sh", "gcc -c x.c; echo 1 error; exit 1")
    suite = CooperSuite(data, "parallel", pairs="conflicting", image=broken)
    [trial] = (await evaluate(suite, "oracle", path=project)).trials
    assert trial.reward is None and "gcc: command not found" in trial.error


async def test_a_supervisor_whose_provider_only_refuses_makes_the_trial_an_error(project, data, server):
    server.script = lambda body: fault(429)
    suite = CooperSuite(data, pairs="conflicting", image=data / "image", supervisor="openai:test")
    [trial] = (await evaluate(suite, model=sp.ScriptedModel(engineer), path=project)).trials
    assert trial.reward is None and "429" in trial.error
    server.script = lambda body: "[]"
    [again] = (await evaluate(suite, model=sp.ScriptedModel(engineer), path=project)).trials
    assert again.reward == 1 and '\\"task\\": \\"Add f1.\\"' in json.dumps(server.requests[-1])
