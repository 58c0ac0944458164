"""The commands of docs/paper.md, as they are written, on tiny data. A scripted server stands for each hosted model."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import cli, json_value, write
from model_server import turn
from roots import make_task
from suites.test_cooperbench import FEATURES, data  # noqa: F401 - a fixture
from tiny import make_model

import shepherd as sp

pytestmark = pytest.mark.usefixtures("owners")

PAGE = (Path(__file__).parent.parent / "docs/paper.md").read_text().replace("\\\n", "")
MODEL = "anthropic:claude-haiku-4-5"
PRICES = f'["{MODEL}"]\nprice = {{ input = 1.0, output = 5.0 }}\n'


@pytest.fixture
def run(project, server, tmp_path, monkeypatch):
    """Runs the page's command that starts so. First it asks for an estimate, which must call no model."""
    monkeypatch.setenv("SHEPHERD_MODELS", str(write(tmp_path / "models.toml", PRICES)))

    def run(start, *more, **names):
        text = re.search(rf"^shepherd ({start}.*)", PAGE, re.M)[1].replace(" --network", "")
        names = {"WORKER": MODEL, "PROPOSER": MODEL, "ADVISOR": MODEL, "SUPERVISOR": MODEL, **names}
        words = [*(names.get(word, word) for word in shlex.split(text)), *more]
        before = len(server.requests)
        assert json_value(project, *words, "--estimate")["cost"] > 0 and len(server.requests) == before
        return cli(project, *words, "--json").stdout

    return run


def proposing(body):
    """As the reflective proposer, it adds a comment. Any other call gets the same few words."""
    if "candidates.d" not in json.dumps(body):
        return "It is 42."
    result = {"parent": 0, "hypothesis": "A comment.", "fix": [], "guard": []}
    edit = ("bash", {"command": "echo '# more' >> candidates.d/0/workflow.py"})
    return ("finish", {"result": result}) if turn(body) else edit


def test_the_supervisor(project, data, server, run):  # noqa: F811
    def script(body):
        text = json.dumps(body)
        if "You supervise" in text:
            return "[]"
        commands = "; ".join(command for number, command in FEATURES.items() if f"Add f{number}." in text)
        return "Done." if turn(body) else ("bash", {"command": commands})

    server.script = script
    found = json.loads(run("eval cooperbench", "--image", data / "image", **{"CooperBench/dataset": data}))
    rates = {name: each["pass_rate"] for name, each in found["settings"].items()}
    assert rates == {"solo": 1, "parallel": 0, "coop": 0, "supervised": 0}


@pytest.mark.parametrize(("suite", "package"), [("math", "math_verify"), ("hover", "bm25s")])
def test_the_optimiser_on_a_data_set(project, server, run, suite, package):
    if not find_spec(package):
        pytest.skip("needs the suites extra")
    rows = [
        {"problem": f"{n}?", "answer": "42", "claim": f"{n}.", "supporting_facts": [["A", 0]]} for n in "abc"
    ]
    for name in ("math500.jsonl", "claims.json"):
        write(project / name, json.dumps(rows))
    write(project / "abstracts.jsonl", '{"title": "A", "text": "It is 42."}')
    server.script = proposing
    report = json.loads(run(f"optimize {suite}", "--max-candidates", 1))
    assert report["candidates"][1]["hypothesis"] == "A comment." and report["test"]["errors"] == 0


def test_the_optimiser_and_compression_on_harbor_tasks(project, rootfs, server, run):
    def script(body):
        if "look for a way to solve it" in (text := json.dumps(body)):
            return '{"call": 1, "hint": "Hurry."}'
        if "candidates.d" in text:
            return proposing(body)
        way = ["echo 42 > answer"] if "Hurry." in text else ["ls", "echo 42 > answer"]
        return ("bash", {"command": way[turn(body)]}) if turn(body) < len(way) else "Done."

    for name in "abc":
        make_task(project / "terminal-bench-2" / name)
    write(
        project / "agent.py",
        'import shepherd as sp\n@sp.task\nasync def solve(task: str) -> str:\n    """Do it."""',
    )
    server.script = script
    report = json.loads(run("optimize agent.py", "--max-candidates", 1, "--image", rootfs))
    assert report["test"]["mean"] == 1 and len(report["candidates"]) == 2
    passed = report["runs"][0]
    task = f"terminal-bench-2/{passed['example']}"
    shorter = json.loads(run("compress", BRANCH=passed["branch"], **{"terminal-bench-2/TASK": task}))
    assert (shorter["calls_before"], shorter["calls_after"]) == (3, 2)


def test_training_with_an_advisor(project, rootfs, server, run):
    if not find_spec("peft"):
        pytest.skip("needs the train extra")
    for name in ("endless-terminals/a", "terminal-bench-2/b"):
        make_task(project / name)
    server.script = lambda body: '{"call": 1, "reply": "Done."}'
    model = f"hf:{make_model(project.parent / 'model')}"
    small = ["--steps", 1, "--tasks-per-step", 1, "--roots", 2, "--branches", 1, "--max-output-tokens", 4]
    short = ["--image", rootfs, "--text-mode", "--system", "Work.", "--max-turns", 1]
    steps = run("train", *small, *short, **{"hf:MODEL": model}).splitlines()
    assert json.loads(steps[-1])["step"] == 1 and len(server.requests) == 2


def test_cache_hits(project, server, tmp_path, monkeypatch):
    server.script = lambda body: ("bash", {"command": "true"}) if turn(body) < 12 else "Done."
    monkeypatch.setenv("SHEPHERD_MODEL", MODEL)
    first, *others = re.search(r"^shepherd (run .*)", PAGE, re.M)[1].split(" && shepherd ")
    assert json_value(project, *shlex.split(first), "--estimate")["cost"] > 0 and not server.requests
    shown = [cli(project, *shlex.split(command)).stdout for command in (first, *others)]
    assert "CACHED" in shown[-1]
    with sp.Store(project) as store:
        assert "Go on." in [message.content for message in store.messages("again")]
