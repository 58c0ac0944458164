import json
import shutil
import sys
from base64 import b64encode, urlsafe_b64encode
from pathlib import Path

import pytest
from helpers import call, cli, git, json_lines, on_disk, png, write
from model_server import ModelServer

import shepherd as sp

CHANGES = (
    "sed -i s/two/2/ src/app.py; printf '\\0\\1\\2' > blob; head -c 999 /dev/urandom > noise; ln -s README link; "
    "chmod +x README; echo x > $'odd \\xff'; mkdir build; echo y > build/out; touch empty"
)


@sp.task
async def worker(issue: str) -> str:
    """Fix it."""


@pytest.fixture
async def recorded(project):
    """The branch b has the built-in agent's run and a command, and w a wrapped agent's run."""
    write(project / ".gitignore", "build\n")
    shutil.copy(Path(__file__).parent.parent / "wrap" / "agents" / "plain.py", project)
    script = [call("bash", command="ls"), call("bash", command=CHANGES), call("nothing"), "Done."]
    async with sp.open(project, branch="b", model=sp.ScriptedModel(script)) as root:
        await root.run(worker, "An issue.")
        await root.sh("printf '\\0\\3' > blob; rm -r src empty; echo file > src")
    return project


def exported(project, ref, format):
    return cli(project, "export", ref, "--format", format).stdout


def test_a_patch_applies(recorded, tmp_path):
    copy = shutil.copytree(recorded, tmp_path / "copy", ignore=shutil.ignore_patterns(".shepherd"))
    cli(recorded, "export", "b@-3", "--format", "patch", "-o", tmp_path / "first")
    cli(recorded, "export", "b", "--format", "patch", "--base", "b@-3", "-o", tmp_path / "second")
    for name in ("first", "second"):
        git(copy, "apply", tmp_path / name)
    cli(recorded, "apply", "b")
    assert {name: data for name, (data, _) in on_disk(copy).items()} == {
        name: data for name, (data, _) in on_disk(recorded).items()
    }


def test_a_repository_has_a_commit_for_each_change(recorded, tmp_path):
    cli(recorded, "export", "b", "--format", "git", "-o", repository := tmp_path / "out")
    subjects = git(repository, "log", "--reverse", "--format=%s").stdout.splitlines()
    assert [each[:8] for each in subjects] == ["Start at", "$ sed -i", "$ printf"]
    git(repository, "fsck", "--strict")
    assert git(repository, "status", "--porcelain", "--ignored").stdout == ""
    cli(recorded, "apply", "b")
    assert {name: (data, mode & 0o170100) for name, (data, mode) in on_disk(repository).items()} == {
        name: (data, mode & 0o170100) for name, (data, mode) in on_disk(recorded).items()
    }
    assert (
        "exists already" in cli(recorded, "export", "b", "--format", "git", "-o", repository, status=1).stderr
    )
    assert "-o DIR" in cli(recorded, "export", "b", "--format", "git", status=1).stderr
    assert (
        "directory that exists"
        in cli(recorded, "export", "b", "-o", tmp_path / "no" / "file", status=1).stderr
    )


def test_the_events_are_those_of_the_log(recorded):
    assert list(map(json.loads, exported(recorded, "b", "jsonl").splitlines())) == json_lines(
        recorded, "log", "b"
    )


@pytest.fixture
def trajectories(recorded):
    with ModelServer([("bash", {"command": "echo seen"}), "Done."]) as server:
        cli(recorded, "wrap", "--name", "w", "--", sys.executable, "plain.py", "anthropic", env=server.env)
    return [json.loads(exported(recorded, ref, "atif")) for ref in ("b", "w", "b@6")]


def test_a_trajectory_pairs_calls_with_their_results(trajectories):
    own, wrapped, cut = trajectories
    assert [step["source"] for step in own["steps"]] == ["system", "user", *["agent"] * 5]
    assert (
        "README" in own["steps"][2]["observation"]["results"][0]["content"]
        and own["steps"][-1]["llm_call_count"] == 0
    )
    assert wrapped["steps"][2]["observation"]["results"] == [
        {"source_call_id": "toolu_0_0", "content": "seen"}
    ]
    assert wrapped["final_metrics"]["total_prompt_tokens"] == 200
    assert "README" in cut["steps"][2]["observation"]["results"][0]["content"]


def test_harbor_validates_the_trajectories(trajectories, illustrated, tmp_path):
    models = pytest.importorskip("harbor.models.trajectories")
    assert [len(models.Trajectory.model_validate(each).steps) for each in trajectories] == [7, 4, 3]
    validator = pytest.importorskip("harbor.utils.trajectory_validator").TrajectoryValidator()
    cli(illustrated, "export", "i", "--format", "atif", "-o", tmp_path / "run.json")
    assert validator.validate(tmp_path / "run.json"), validator.errors


def test_the_spans_are_valid_otlp(recorded):
    from google.protobuf.json_format import ParseDict
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    def protobuf_ids(fields):  # OTLP's JSON differs from protobuf's only in having them in hexadecimal.
        return {
            key: urlsafe_b64encode(bytes.fromhex(value)).decode() if key.endswith("Id") else value
            for key, value in fields.items()
        }

    data = json.loads(exported(recorded, "b", "otel"), object_hook=protobuf_ids)
    spans = ParseDict(data, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
    names = {span.span_id: span.name for span in spans}
    assert len(names) == len(spans) and {(len(span.trace_id), len(span.span_id)) for span in spans} == {
        (16, 8)
    }
    under = [(span.name, names[span.parent_span_id]) for span in spans[1:]]
    assert under[1:3] == [
        ("chat scripted", "invoke_agent worker"),
        ("execute_tool shell", "invoke_agent worker"),
    ]
    assert under[-1] == ("execute_tool shell", "shepherd b")
    assert {"gen_ai.operation.name", "gen_ai.usage.input_tokens"} <= {
        each.key for each in spans[2].attributes
    }


@pytest.fixture
async def illustrated(project):
    """The branch i has an agent that looked at an image, and was then given a follow-up."""
    (project / "plot.png").write_bytes(png(3, 2))
    script = [call("read_file", path="plot.png"), "Grey.", "Quite grey."]
    async with sp.open(project, branch="i", model=sp.ScriptedModel(script)) as root:
        await root.run(worker, "Look.")
        await root.inject("How grey?")
        await root.resume()
    return project


def test_images_are_exported(illustrated, tmp_path):
    encoded = b64encode(png(3, 2)).decode()
    assert f"data:image/png;base64,{encoded}" in exported(illustrated, "i", "atif")
    assert rf"\"mime_type\":\"image/png\",\"content\":\"{encoded}\"" in exported(illustrated, "i", "otel")
    for format in ("atif", "jsonl"):
        cli(illustrated, "export", "i", "--format", format, "-o", tmp_path / format)
        assert [path.read_bytes() for path in (tmp_path / f"{format}.images").iterdir()] == [png(3, 2)]
    steps = json.loads((tmp_path / "atif").read_text())["steps"]
    _, image = steps[2]["observation"]["results"][0]["content"]
    assert (tmp_path / image["source"]["path"]).read_bytes() == png(3, 2)
    assert [step["message"] for step in steps[3:]] == ["Grey.", "How grey?", "Quite grey."]
