"""run, resume, replay, demo and doctor, with the real SDK against a local server."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from helpers import SHEPHERD, cli, json_lines, json_value, on_disk, store_of, write
from model_server import KEY, ModelServer

from shepherd.cli import doctor
from shepherd.sandbox.portable.backend import landlock_version

MODEL = ("--model", "openai:test")
SCRIPT = [("bash", {"command": "echo one >> log"}), ("bash", {"command": "echo two >> log"}), "All done."]


def test_a_run_is_forked_in_the_middle_and_a_new_process_resumes_it(project):
    with ModelServer(SCRIPT) as server:
        shown = cli(project, "run", "Write the log.", "--name", "a", *MODEL, env=server.env).stdout
        assert "$ echo one >> log" in shown and shown.count("All done.") == 1 and "1 file changed" in shown
        middle = next(entry for entry in json_lines(project, "log", "a") if entry["kind"] == "shell.outcome")
        cli(project, "fork", f"a@{middle['step']}", "b", "--note", "Hurry.")
        assert cli(project, "resume", "b", "-q", env=server.env).stdout == "All done.\n"
        assert len(server.requests) == 5 and "Hurry." in str(server.requests[3])
    assert cli(project, "show", "b:log").stdout == "one\ntwo\n"
    assert "Hurry." in cli(project, "show", "b", "--messages").stdout
    assert [(b["status"], b["usage"]["calls"]) for b in json_value(project, "ls")] == [("done", 3)] * 2
    assert "in (0% cached)" in cli(project, "log", "a").stdout
    assert "replays as recorded" in cli(project, "replay", "b").stdout
    assert not any(KEY.encode() in file.read_bytes() for file in store_of(project).glob("*.*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_steps_stream_and_an_interrupt_leaves_a_resumable_branch(project, number):
    script = [SCRIPT[0], ("bash", {"command": "echo lost >> log; sleep ${NAP:-0}"}), "All done."]
    with ModelServer(script) as server:
        command = [*SHEPHERD, "run", "Work.", "--name", "a", *MODEL, "-e", "NAP=300"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=project, env={**os.environ, **server.env}, **pipes) as process:
            assert any("sleep" in line for line in process.stdout)
            assert json_value(project, "ls")[0]["status"] == "running"
            assert "one writer" in cli(project, "exec", "a", "--", "true", status=1).stderr
            process.send_signal(number)
            errors = process.stderr.read()
        assert process.returncode == 130 and "shepherd resume a" in errors and "Traceback" not in errors
        cli(project, "resume", "a", "-e", "NAP=0", env=server.env)
        assert len(server.requests) == 3
    assert cli(project, "show", "a:log").stdout == "one\nlost\n"


def test_a_limit_stops_the_run_and_a_higher_one_carries_on(project):
    with ModelServer(SCRIPT) as server:
        stopped = cli(project, "run", "Work.", *MODEL, "--max-turns", "1", env=server.env, status=1)
        assert "shepherd resume main" in stopped.stderr
        events = json_lines(project, "resume", "main", "--max-turns", "5", env=server.env)
    assert events[-1]["event"]["result"] == "All done."


def test_a_missing_key_and_an_unreachable_server_are_explained(project):
    assert "OPENAI_API_KEY" in cli(project, "run", "Work.", *MODEL, status=1).stderr
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        failed = cli(
            project, "run", "Work.", "--name", "b", *MODEL, env={"OPENAI_BASE_URL": address}, status=1
        )
    assert address in failed.stderr and "shepherd resume b" in failed.stderr


FLOW = """
    import shepherd as sp

    @sp.task
    async def flow(word: str, times: int = 1) -> dict:
        await sp.sh("echo first > f")
        return {"said": (await sp.sh(f"echo {word * times}")).stdout, "ratio": 1 / times}

    @sp.task
    async def unrecordable() -> object:
        return open
"""


def test_a_task_in_a_file_runs_and_its_record_is_a_regression_test(project):
    flow = write(project / "flow.py", FLOW)
    before = on_disk(project)
    arguments = ("--arg", "word=12", "--arg", "times=2")
    done = cli(project, "run", "flow.py:flow", *arguments, "-q", env={"PYTHONDONTWRITEBYTECODE": ""})
    assert done.stdout == '{"said":"1212\\n","ratio":0.5}\n'
    assert on_disk(project) == before
    assert json_value(project, "replay", "main")["verified"]

    flow.write_text(flow.read_text().replace("echo {word", "echo edited {word"))
    assert "echo edited" in cli(project, "replay", "main", status=1).stderr
    edited = cli(project, "replay", "main", "--task", "flow.py:flow", "--name", "edited").stdout
    assert "Went live at step 4" in edited and "edited 1212" in edited
    assert [branch["name"] for branch in json_value(project, "ls")] == ["main", "edited"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("flow.py:flow", "word is missing"),
        ("flow.py:flow --arg wrod=x", "word, times"),
        ("flow.py:flow --arg word=x --arg times=many", "not a valid int"),
        ("flow.py:flwo", "Its tasks are: flow"),
        ("flow.py:unrecordable", "cannot be recorded"),
        ("flow.py:flow --arg word=x --arg times=0", "flow.py, line 7"),
    ],
)
def test_a_bad_task_or_argument_is_explained(project, args, message):
    write(project / "flow.py", FLOW)
    assert message in cli(project, "run", *args.split(), status=1).stderr


def test_the_demo_fails_forks_and_passes(tmp_path):
    shown = cli(tmp_path, "demo", "--keep", "kept").stdout
    assert "scripted" in shown and shown.count("tests FAIL") == 3 and shown.count("tests pass") == 1
    assert "% 2" in cli(tmp_path / "kept", "show", "main:stats.py").stdout
    assert "replays as recorded" in cli(tmp_path / "kept", "replay", "main").stdout


def test_doctor_probes_and_leaves_nothing(project):
    checks = {finding["check"]: finding["status"] for finding in json_value(project, "doctor")}
    assert [checks[name] for name in ("store", "overlay")] == ["ok"] * 2
    assert sorted(os.listdir(project)) == ["README", "src"]


@pytest.mark.parametrize(
    ("version", "remote", "says"),
    [
        ((3, 51, 3), False, ""),
        ((3, 44, 6), False, ""),
        ((3, 51, 2), False, "3.51.3"),
        ((3, 53, 0), True, "two hosts"),
    ],
)
def test_doctor_names_what_can_damage_the_database(project, monkeypatch, version, remote, says):
    monkeypatch.chdir(project)
    monkeypatch.setattr("sqlite3.sqlite_version_info", version)
    if remote:
        monkeypatch.setattr(doctor.mappings, "filesystem_type", lambda fd: 0x6969)
    _, status, detail = doctor._sqlite()
    assert status == ("note" if says else "ok") and says in detail


UNDER_A_LISTENER = """
import ctypes, subprocess, sys
from shepherd.sandbox.helper import seccomp_notify
ctypes.CDLL(None).prctl(38, 1, 0, 0, 0)  # No new privileges, without which only root may add a filter.
seccomp_notify.install([])
sys.exit(subprocess.call(sys.argv[1:]))
"""


@pytest.mark.skipif(not landlock_version(), reason="needs Landlock")
def test_under_another_seccomp_listener_the_portable_backend_takes_over(project):
    """As on WSL2 with mirrored networking: https://github.com/microsoft/WSL/issues/9548"""
    cli(project, "new", "b")
    command = [sys.executable, "-c", UNDER_A_LISTENER, *SHEPHERD, "exec", "b", "--", "cat README"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "hello\n")
    assert "networkingMode=nat" in done.stderr and "Falling back on the portable backend" in done.stderr


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs util-linux")
@pytest.mark.parametrize("command", ["doctor", "new b --backend overlay"])
def test_denied_user_namespaces_are_named_with_the_remedy(project, command):
    deny = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'  # It holds in the new namespace alone.
    wrapped = ["unshare", "--user", "--map-root-user", "sh", "-c", deny, "sh", *SHEPHERD, *command.split()]
    done = subprocess.run(wrapped, cwd=project, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "user namespaces" in done.stdout + done.stderr and "sysctl" in done.stdout + done.stderr


def test_doctor_names_the_flags_that_a_container_lacks(project):
    """As in Podman, part of /proc is covered."""
    cover = 'mount --bind /dev/null /proc/cmdline && exec "$@"'
    command = [
        "unshare",
        "--user",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        cover,
        "sh",
        *SHEPHERD,
        "doctor",
    ]
    env = {**os.environ, "container": "podman"}
    env.pop("KUBERNETES_SERVICE_HOST", None)
    said = subprocess.run(command, cwd=project, capture_output=True, text=True, env=env).stdout
    assert "failed  container  Podman. Start it again with:" in said and "--security-opt unmask=ALL" in said
    assert (
        "with all that overlays and process forks need"
        in cli(project, "doctor", env={"container": "podman"}).stdout
    )
