"""Forking and resuming a wrapped agent, which is restored from its image or catches up with the record."""

import json
import socket
import sys

import pytest
from helpers import PYTHON, call, cli, commits, json_value, out
from model_server import PROVIDERS, Answer, turn

import shepherd as sp

# The test agent puts a random id in its prompt, as real ones do.
pytestmark = pytest.mark.filterwarnings("ignore:The agent's prompt at step")


@pytest.fixture(params=["keep", "restart"])
async def root(project, server, request):
    async with sp.open(project, processes=request.param) as scope:
        yield scope


MESSY = (
    "mktemp; date +%N | tee stamp; echo x >> tally; mkdir -p d$(date +%N)/e; rm README; ln -s $(date +%N) link; "
    "chmod 500 src; head -c 1500000 /dev/urandom > big"
)
THINKING = {"type": "thinking", "thinking": "Hmm.", "signature": "signed"}


def plain(*flags):
    return sp.wrap([sys.executable, "-S", "programs/plain.py", *flags])


def bash(command):
    return ("bash", {"command": command})


def items(body):
    return body.get("messages") or body["input"]


@pytest.mark.parametrize(("start", "api"), list(enumerate(PROVIDERS)))
async def test_a_fork_at_any_step_has_the_recorded_prefix_and_files(root, server, start, api):
    first = [THINKING, bash(MESSY)] if api == "anthropic" else bash(MESSY)
    server.script = [first, [bash("cat stamp > copy"), bash("echo x >> tally")], "Done."]
    await root.run(plain(api, "stream"))
    recorded, log = list(server.requests), root.log()
    for commit in log[commits(root, "tool.outcome")[0].index + start : -1 : 3]:
        server.requests.clear()
        fork = await root.fork(commit)
        assert await fork.resume() == "Done.\n"
        replies = sum(each.event.kind == "model.outcome" for each in log[: commit.index + 1])
        assert server.requests == recorded[replies:], commit.index
        assert (await fork.diff(root)).paths == [], commit.index
        assert fork.messages() == root.messages()


@pytest.mark.filterwarnings("ignore:The agent starts again and catches up")
async def test_every_backend_restores_files_and_names_from_earlier_output(project, server, backend):
    def script(body):
        name = "$TMPDIR/" + items(body)[3]["content"].split()[0].rpartition("/")[2] if turn(body) else ""
        return [bash(MESSY), bash(f"echo kept > {name}"), bash(f"cat {name}"), "Done."][turn(body)]

    server.script = script
    async with sp.open(project, network="host") as root:
        await root.run(plain("openai"))
        fork = await root.fork(commits(root, "model.intent")[2])
        await fork.resume()
        assert (
            server.requests[4:] == server.requests[2:4]
            and items(server.requests[-1])[-1]["content"] == "kept"
        )
        listing = "find . -printf '%p %m %y %l\\n' | sort; cksum big; stat -c %y stamp"
        assert await out(fork, listing) == await out(root, listing)


async def test_in_an_image(project, server, rootfs, owners):
    script = """
    for n in 1 2; do
        body='{"model": "m", "messages": [{"role": "user", "content": "Call '$n'"}]}'
        exec 3<> /dev/tcp/127.0.0.1/47800
        printf 'POST /v1/chat/completions HTTP/1.0\\r\\nContent-Length: %s\\r\\n\\r\\n%s' ${#body} "$body" >&3
        cat <&3 > /dev/null
        echo $RANDOM$RANDOM > /etc/made$n
    done
    """
    server.script = ["Yes."]
    async with sp.open(project, image=rootfs) as root:
        await root.run(sp.wrap(script))
        fork = await root.fork(commits(root, "model.intent")[1])
        await fork.resume()
        assert await fork.read("/etc/made1") == await root.read("/etc/made1") and len(server.requests) == 3


async def test_an_edit_at_the_fork_is_kept_and_a_fork_can_be_forked(root, server):
    server.script = [bash("date +%N | tee a"), bash("cat a"), bash("cat a"), "Done."]
    await root.run(plain("openai"))
    fork = await root.fork(commits(root, "model.intent")[1])
    await fork.write("a", "edited")
    await fork.inject("A note.")
    await fork.resume()
    assert [each["content"] for each in items(server.requests[-1])[4::2]] == ["A note.", "edited", "edited"]
    again = await fork.fork(commits(fork, "model.intent")[-1])
    await again.resume()
    assert server.requests[-1] == server.requests[-2] and await again.read("a") == b"edited"


@pytest.mark.parametrize("api", PROVIDERS)
async def test_another_model_takes_over(root, server, api, monkeypatch):
    monkeypatch.setenv("SHEPHERD_MODEL", "openai:ignored")
    server.script = [bash("echo 1 > a"), "Done."]
    await root.run(plain(api, "stream"))
    at = commits(root, "model.intent")[1]
    for model in ("openai:other", "anthropic:other"):
        assert await (await root.fork(at, model=model)).resume() == "Done.\n"
    assert [body["model"] for body in server.requests] == ["own", "own", "other", "other"]
    assert "echo 1 > a" in json.dumps(server.requests[2]) and "echo 1 > a" in json.dumps(server.requests[3])
    fork = await root.fork(at, model=sp.ScriptedModel(["", call("bash", command="echo 2 > a"), "Mine."]))
    assert await fork.resume() == "Mine.\n" and await fork.read("a") == b"2\n" and len(server.requests) == 4


def test_commands_have_no_network_until_it_has_caught_up(project, server, backend):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        knock = f"{PYTHON} -c 'import socket; socket.socket().connect_ex((\"127.0.0.1\", {listener.getsockname()[1]}))'"
        server.script = [bash(knock), bash(knock), "Done."]
        cli(
            project,
            "wrap",
            "--name",
            "b",
            "--host-network",
            "--",
            sys.executable,
            "programs/plain.py",
            "openai",
        )
        cli(project, "fork", "b@7", "c")
        cli(project, "resume", "c", "--host-network")
        listener.setblocking(False)
        for _ in range(3):
            listener.accept()[0].close()
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_divergence_is_reported_at_its_step(project, server, monkeypatch):
    monkeypatch.setenv("SHEPHERD_MODEL", "openai:ignored")
    server.script = [bash("echo tests $STATE"), Answer(bash("true")), "Done."]
    agent = f"test -z $QUIT && {PYTHON} programs/plain.py openai"
    cli(project, "wrap", "--name", "b", "-e", "PROMPT=Be kind.", "-e", "STATE=pass", "--", agent)
    before = json_value(project, "show", "b@11")["id"]

    def resume(name, variable, status):
        cli(project, "fork", "b@11", name)
        return cli(project, "resume", name, "-e", variable, status=status).stderr

    said = resume("c", "PROMPT=Be cruel.", 1)
    assert "diverged from the record at step 3" in said and "Be kind." in said and "Be cruel." in said
    assert "at step 3" in (said := resume("d", "QUIT=1", 1)) and "ended with status 1" in said
    assert len(server.requests) == 3 and json_value(project, "show", "c")["parents"] == [before]
    assert "at step 7" in (said := resume("e", "STATE=fail", 0)) and "tests fail" in said
    assert server.requests[3] == server.requests[2]


async def test_calls_made_at_once_are_matched_in_any_order(root, server):
    script = """
import json, os, random, urllib.request
from concurrent.futures import ThreadPoolExecutor
def ask(text):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    return reply["choices"][0]["message"]["content"]
print(ask(" ".join(sorted(ThreadPoolExecutor().map(ask, random.sample("abcdef", 6))))))
"""
    server.script = lambda body: items(body)[0]["content"].upper()
    await root.run(sp.wrap([sys.executable, "-c", script]))
    for number in (2, 5):
        server.requests.clear()
        assert await (await root.fork(commits(root, "model.outcome")[number])).resume() == "A B C D E F\n"
        assert len(server.requests) == 6 - number


async def test_a_finished_agent_does_not_run_again_for_its_caller(root, server):
    @sp.task
    async def caller() -> str:
        said = await plain("openai")()
        return said + (await sp.sh("cat tally")).stdout

    server.script = [bash("echo x >> tally"), "Done."]
    await root.run(caller)
    assert await (await root.fork(commits(root, "shell.intent")[0])).resume() == "Done.\nx\n"
    assert await (await root.fork(commits(root, "model.intent")[1])).resume() == "Done.\nx\n"
    assert len(server.requests) == 3


def test_it_is_forked_in_another_store(project, server, tmp_path):
    server.script = [bash("date +%N > a"), "Done."]
    cli(project, "wrap", "--name", "b", "--", sys.executable, "programs/plain.py", "anthropic")
    cli(project, "export", "b@7", "-o", tmp_path / "bundle")
    (other := tmp_path / "other").mkdir()
    cli(other, "import", tmp_path / "bundle", "--name", "c")
    assert cli(other, "resume", "c").stdout == "Done.\n" and server.requests[2] == server.requests[1]
    assert "replays as recorded" in cli(other, "replay", "c").stdout


async def test_a_command_that_was_cut_short_runs_again_and_a_repair_is_kept(root, server):
    server.script = [
        bash("echo half >> work; test -e repair || { kill -9 $PPID; exit; }; echo whole >> work"),
        "Done.",
    ]
    with pytest.raises(sp.AgentFailed, match="137"):
        await root.run(plain("openai"))
    with pytest.raises(sp.AgentFailed):
        await root.resume()
    await root.write("repair", "")
    assert await root.resume() == "Done.\n" and await root.read("work") == b"half\nwhole\n"
    assert [turn(body) for body in server.requests] == [0, 1]


async def test_a_held_call_is_decided_anew_on_a_fork(root, server):
    server.script = [bash("touch made"), "Done."]
    with root.intercept(lambda intent: None):
        await root.run(plain("openai"))
    fork = await root.fork(commits(root, "tool.intent")[0])
    with fork.intercept(lambda intent: sp.Deny("No.") if intent.kind == "tool.intent" else None):
        await fork.resume()
    assert (await root.diff()).paths == ["made"] and (await fork.diff(root.log()[0])).paths == []


async def test_an_agent_that_shortens_its_history_keeps_its_note_and_one_that_names_the_last_response_too(
    root, server
):
    script = """
import json, os, urllib.request
def ask(path, **body):
    data = json.dumps({"model": "m", **body}).encode()
    return json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + path, data))
said = [{"role": "user", "content": "A long task."}]
for n in range(3):
    reply = ask("/chat/completions", messages=said)["choices"][0]["message"]
    said += [reply, {"role": "user", "content": f"Output {n}"}]
    said[0] = {"role": "user", "content": "Short."} if n else said[0]
ask("/responses", input="More.", previous_response_id=ask("/responses", input="More.")["id"])
"""
    server.script = lambda body: "Yes."
    await root.inject("A note.")
    await root.run(sp.wrap([sys.executable, "-c", script]))
    assert [[each["content"] for each in body["messages"][:2]] for body in server.requests[1:3]] == [
        ["A long task.", "A note."],
        ["Short.", "A note."],
    ]
    assert [each.content for each in root.messages()] == ["More.", "Yes."] * 2
    for number, commit in enumerate(commits(root, "model.intent")[2::2]):
        await (await root.fork(commit)).resume()
        assert server.requests[5 + 3 * number] == server.requests[2 + 2 * number]


@pytest.mark.parametrize(
    ("recorded", "now", "status"),
    [
        ("Fix auth_v2.py", "Fix billing3.go", 1),
        ("Set retries=0", "Set timeout=900", 1),
        ("It was added", "It was dead", 1),
        ("Today is 2026-01-02, in /tmp/a1b2c3", "Today is 2026-03-04, in /tmp/zzyy", 0),
    ],
)
def test_another_prompt_is_refused_and_other_numbers_in_it_are_reported(
    project, server, recorded, now, status
):
    server.script = [bash("true"), "Done."]
    cli(
        project, "wrap", "--name", "b", "-e", f"PROMPT={recorded}", "--", f"{PYTHON} programs/plain.py openai"
    )
    cli(project, "fork", "b@7", "c")
    said = cli(project, "resume", "c", "-e", f"PROMPT={now}", status=status).stderr
    assert recorded in said and now in said
    assert ("diverged" if status else "The model keeps the recorded prompt") in said
