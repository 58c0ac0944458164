"""The commands on branches, run as real processes."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from helpers import SHEPHERD, cli, json_lines, json_value, on_disk, store_of, write

import shepherd as sp


@pytest.fixture
def work(project):
    cli(project, "new", "work")
    cli(project, "exec", "work", "--", "echo changed > README")
    return project


def test_exec_passes_arguments_output_and_status(work):
    before = on_disk(work)
    assert (
        cli(work, "exec", "work", "--", "printf", "%s|", "a b", "$HOME", "--", "-x").stdout
        == "a b|$HOME|--|-x|"
    )
    failed = cli(work, "exec", "work", "--", "echo oops >&2; cd src; exit 4", status=4)
    assert failed.stderr == "oops\n"
    assert cli(work / "src", "exec", "work", "-e", "A=1", "--", "echo $A; ls").stdout == "1\napp.py\n"
    assert (
        "out of time" in cli(work, "exec", "work", "--timeout", "0.1", "--", "sleep", "60", status=124).stderr
    )
    assert on_disk(work) == before


def test_log_show_diff_and_ls(work):
    log = json_lines(work, "log", "work")
    assert [entry["kind"] for entry in log] == ["import", "shell.intent", "shell.outcome"]
    assert log[2]["parents"] == [log[1]["id"]] and log[2]["tree"] != log[1]["tree"]
    assert json_lines(work, "log", "work", "-n", "1") == log[2:]
    assert json_value(work, "show", log[2]["id"][:8])["changes"][0]["path"] == "README"
    assert "$ echo changed > README" in cli(work, "show", "work").stdout
    assert cli(work, "show", "work@0:README").stdout == "hello\n"
    assert "-hello\n+changed\n" in cli(work, "diff", "work").stdout
    assert "-changed\n+hello\n" in cli(work, "diff", "work", "work@0").stdout
    assert cli(work, "diff", "work", "--name-status").stdout == "M\tREADME\n"
    assert [(b["name"], b["head"], b["status"]) for b in json_value(work, "ls")] == [
        ("work", log[2]["id"], "idle")
    ]


def test_fork_merge_and_the_graph(work):
    cli(work, "fork", "work@0", "side")
    cli(work, "exec", "side", "--", "touch", "new")
    assert json_value(work, "merge", "side", "--into", "work")["paths"] == ["new"]
    for flags, expected, side in (
        (["--commits"], ["●", "├─╮", "│●", "│●", "●│", "●│", "├─╯", "●"], 3),
        ([], ["●", "├─╮", "│●", "●│", "├─╯", "●"], 2),
    ):
        drawn = cli(work, "log", *flags).stdout.splitlines()
        assert ["".join(c for c in line[:4] if c in "●│├─╮╯") for line in drawn] == expected
        assert "(side)" in drawn[side] and "(work)" in drawn[-1]


def test_revert_and_discard_say_how_to_undo_them(work):
    for command in (("revert", "work", "work@0"), ("discard", "work")):
        undo = cli(work, *command).stdout.split("`")[1].split()[1:]
        assert cli(work, "show", "work:README", status=int(command[0] == "discard")).stdout != "changed\n"
        cli(work, *undo)
        assert cli(work, "show", "work:README").stdout == "changed\n"


def test_a_conflict_names_the_flag_that_settles_it(work):
    write(work / "README", "mine\n")
    message = cli(work, "apply", "work", status=1).stderr
    assert "README" in message and "--on-conflict" in message
    cli(work, "apply", "work", "--on-conflict", "theirs")
    assert (work / "README").read_text() == "changed\n"
    cli(work, "apply", "work", "--undo")
    assert (work / "README").read_text() == "mine\n"


def test_bisect_names_the_command(work):
    cli(work, "exec", "work", "--", "touch", "later")
    found = cli(work, "bisect", "work", "--check", "grep -q hello README").stdout
    assert "step 2" in found and "echo changed > README" in found
    assert len(json_value(work, "ls")) == 1


def test_a_shell_at_a_past_commit_keeps_a_branch_only_if_files_changed(work):
    assert cli(work, "shell", "work@0", input="cat README").stdout == "hello\n"
    assert len(json_value(work, "ls")) == 1
    name = cli(work, "shell", "work@0", input="touch kept").stderr.split()[-1].rstrip(".")
    assert cli(work, "diff", name, "--name-status").stdout == "A\tkept\n"


def on_terminal(directory, *args, keys=None):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*SHEPHERD, *args], cwd=directory, stdin=theirs, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        seen = b""
        try:
            while chunk := os.read(ours, 4096):
                seen += chunk
                if keys and b"(work) " in seen:
                    keys = os.write(ours, keys) and None
        except OSError:
            pass
    os.close(ours)
    return process.returncode, seen


def test_an_interactive_shell_has_a_terminal_and_is_recorded(work):
    status, seen = on_terminal(work, "shell", "work", keys=b"tty; touch typed; cd src; export A=7; exit 3\n")
    assert status == 3 and b"/dev/pts/" in seen
    assert cli(work, "exec", "work", "--", "echo $A $TERM; ls ../typed").stdout == "7 dumb\n../typed\n"


def test_control_characters_stay_text(work):
    attack = "printf '\\033]0;title\\007' | tee $'\\033]0;name'"
    for args in (
        ("exec", "work", "--", attack),
        ("log", "work"),
        ("log", "work", "--json"),
        ("show", "work"),
        ("diff", "work"),
        ("diff", "work", "--name-status"),
        ("apply", "work"),
    ):
        status, seen = on_terminal(work, *args)
        assert status == 0 and b"]0;" in seen and b"\x1b]" not in seen and b"\x07" not in seen, args


def test_markup_stays_text_and_wide_characters_keep_their_columns(work):
    markup = "[bold red]x[/] [link=y]:smile:[/nothing]"
    cli(work, "exec", "work", "--", f"echo '{markup}' | tee marked")
    for args in (("log", "work"), ("log", "--commits"), ("show", "work"), ("diff", "work")):
        status, seen = on_terminal(work, *args)
        assert status == 0 and markup[:21].encode() in seen, args
    cli(work, "fork", "work", "分岐")
    _, narrow, wide, _ = cli(work, "ls").stdout.splitlines()
    assert narrow.index("idle") == wide.index("idle") + 2


def test_log_follows_from_another_process(work):
    command = [*SHEPHERD, "log", "-f", "work", "--json"]
    with subprocess.Popen(
        command, cwd=work, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as follower:
        seen = [json.loads(follower.stdout.readline()) for _ in range(3)]
        follower.send_signal(signal.SIGSTOP)  # However late it looks, it misses nothing.
        cli(work, "exec", "work", "--", "echo one")
        cli(work, "revert", "work", "work@0")
        cli(work, "exec", "work", "--", "echo two")
        cli(work, "discard", "work")
        follower.send_signal(signal.SIGCONT)
        output, errors = follower.communicate()
    seen += map(json.loads, output.splitlines())
    assert [entry["event"]["stdout"] for entry in seen if entry["kind"] == "shell.outcome"] == [
        "",
        "one\n",
        "two\n",
    ]
    assert "reverted" in errors and "discarded" in errors


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("log wrok", "Did you mean work?"),
        ("show work@99", "from 0 to 2"),
        ("show work:nothing", "no file nothing"),
        ("exec nope -- true", "no branch 'nope'"),
        ("new work", "exists already"),
        ("new a@b", "not a valid branch name"),
        ("fork work work", "exists already"),
        ("fork work b --model gpt", "names no model"),
        ("revert work 0000", "no branch or commit"),
        ("resume work", "no unfinished task"),
        ("replay work", "nothing to replay"),
        ("run prompt", "needs a model"),
        ("run missing.py:task", "no file missing.py"),
        ("exec work -e UNSET_NAME -- true", "no variable UNSET_NAME"),
        ("-C nowhere ls", "nowhere: No such file"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(work, args, message):
    with sp.Store(work) as store:
        before = store.refs.all()
        done = cli(work, *args.split(), status=1)
        assert message in done.stderr and done.stderr.count("\n") == 1
        assert store.refs.all() == before


def test_reading_without_a_store_creates_none(project):
    assert "no store" in cli(project, "ls", status=1).stderr
    assert store_of(project) is None and not (project / ".shepherd").exists()


def test_reading_imports_nothing_heavy(work):
    probe = "import sys; from shepherd.cli.main import main; main(['log', 'work']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", probe], cwd=work, text=True).split()
    assert "shepherd.trace.store" in loaded
    assert not {"asyncio", "pydantic", "openai", "anthropic", "pygit2"} & set(loaded)
