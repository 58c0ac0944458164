"""Recording a wrapped agent, and what reaches it."""

import asyncio
import json
import socket
import sys
import threading

import pytest
from helpers import (
    PYTHON,
    cli,
    commits,
    is_suspended_in,
    json_lines,
    json_value,
    kinds,
    on_disk,
    store_of,
    until,
    write,
)
from model_server import FORMATS, KEY, Answer, Raw, fault, turn
from roots import make_task
from wrapping import plain

import shepherd as sp
from shepherd.workspace.policy import ScopePolicy

# The test agent puts a random id in its prompt, as real ones do.
pytestmark = pytest.mark.filterwarnings("ignore:The agent's prompt at step")

WRITES = [("bash", {"command": "echo 1 > a"}), ("bash", {"command": "echo 2 > b; cat a"}), "Done."]


def last_text(body):
    return json.dumps((body.get("messages") or body.get("input") or body["contents"])[-1])


@pytest.mark.parametrize("flags", [(), ("stream",)])
@pytest.mark.parametrize("api", FORMATS)
async def test_each_call_is_recorded_with_its_files(root, project, server, api, flags):
    server.script, before = WRITES, on_disk(project)
    assert await root.run(plain(api, *flags), "The task.") == "Done.\n"
    turn = ["model.intent", "model.outcome", "tool.intent", "tool.outcome"]
    assert kinds(root) == [
        "import",
        "task.start",
        "wrap.intent",
        *turn,
        *turn,
        *turn[:2],
        "wrap.outcome",
        "task.end",
    ]
    asked = commits(root, "model.intent")
    assert [each.diff(root.log()[0]).paths for each in asked] == [[], ["a"], ["a", "b"]]
    assert [len(each.event.messages) for each in asked] == [2, 1, 1]
    assert commits(root, "tool.intent")[0].event.args == {"command": "echo 1 > a"}
    assert [each.content for each in root.messages()[1:]] == ["The task.", "", "", "", "1", "Done."]
    assert (root.usage.calls, root.usage.input_tokens, asked[0].event.model) == (3, 300, f"{api}:own")
    assert KEY in json.dumps(server.headers[0]) and "shepherd-gateway" not in json.dumps(server.headers)
    assert on_disk(project) == before


async def test_a_stream_reaches_the_agent_as_it_comes(root, server):
    script = """
import os, urllib.request
reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    b'{"model": "m", "stream": true, "messages": [{"role": "user", "content": "Hi."}]}')
reply.readline()
try:
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        b'{"model": "second", "messages": [{"role": "user", "content": "Began."}]}')
finally:
    print(reply.read().decode()[-14:])
"""
    began = threading.Event()
    first = Answer("Hello there.", midway=lambda: waited.append(began.wait(30)))
    server.script, waited = lambda body: (began.set() or "Yes.") if body["model"] == "second" else first, []
    assert "[DONE]" in await root.run(sp.wrap([sys.executable, "-c", script]))
    assert waited == [True]


def test_the_key_is_in_neither_the_sandbox_nor_the_store(project, server):
    spy = "env; cat /proc/*/environ /proc/*/cmdline; grep -rs --exclude=seen sk-test ~/.config /tmp /run"
    server.script = [
        ("bash", {"command": f"({spy}) | tr -d '\\0' | tee seen"}),
        fault(401, f"Bad key {KEY}."),
    ]
    done = cli(
        project,
        "wrap",
        "--name",
        "b",
        "-e",
        "OPENAI_API_KEY",
        "--",
        f"{PYTHON} programs/plain.py openai",
        status=3,
    )
    seen = cli(project, "show", "b:seen").stdout
    assert "OPENAI_API_KEY=shepherd-gateway" in seen and "Bad key [key]." in done.stdout
    with sp.Store(project) as store:
        objects = [
            store.graph.objects.get(key) for (key,) in store.graph.database.rows("SELECT id FROM objects")
        ]
    files = [path.read_bytes() for path in store_of(project).rglob("*") if path.is_file()]
    assert not any(
        KEY.encode() in data for data in [*objects, *files, done.stdout.encode(), done.stderr.encode()]
    )
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"


async def test_only_its_own_scope_reaches_the_gateway(project, server):
    release = threading.Event()
    server.script = lambda body: release.wait(60) and "Done."
    async with sp.open(project) as root:
        running = asyncio.create_task(root.run(plain("openai")))
        await until(lambda: server.requests)
        sibling = await root.fork()
        assert (await sibling.sh("echo > /dev/tcp/127.0.0.1/47800")).exit_code != 0
        with pytest.raises(sp.BranchBusy, match="Fork it"):
            await root.sh("true")
        release.set()
        assert await running == "Done.\n"


async def test_on_the_hosts_network_it_takes_a_token(project, server, backend):
    script = f"""
{PYTHON} programs/plain.py openai
OPENAI_BASE_URL=$(echo $OPENAI_BASE_URL | cut -d/ -f1-3)/v1 {PYTHON} programs/plain.py openai; true
"""
    server.script = ["Done."]
    async with sp.open(project, network="host") as root:
        assert (await root.run(sp.wrap(script))).startswith("Done.\nerror 403")
    assert len(server.requests) == 1


async def test_the_portable_backend_says_what_it_needs(project, server, backend):
    if backend == "portable":
        async with sp.open(project) as root:
            with pytest.raises(sp.SandboxUnavailable, match="--host-network"):
                await root.run(plain("openai"))
    else:
        server.script = ["Done."]
        async with sp.open(project) as root:
            assert await root.run(plain("openai")) == "Done.\n"


async def test_errors_reach_the_agent_as_they_were_sent(root, server):
    limited = Raw(429, '{"error": {"message": "Slow down."}, "own": 1}', {"retry-after": "7"})
    server.script = lambda body: limited if len(server.requests) == 1 else "Done."
    assert await root.run(plain("anthropic", "retry")) == f"error 429 7 {limited.body}\nDone.\n"
    assert "429 (Slow down.)" in commits(root, "model.outcome")[0].event.error.message
    assert [each.role for each in root.messages()] == ["system", "user", "assistant"]


@pytest.mark.parametrize("api", FORMATS)
async def test_a_cut_stream_is_recorded_as_cut_and_can_be_resumed(root, server, api):
    server.script = [WRITES[0], Answer("Half of it", drop=1 if api == "gemini" else 3)]
    with pytest.raises(sp.ModelError, match="was cut"):
        await root.run(plain(api, "stream"))
    cut = commits(root, "model.outcome")[-1].event
    assert cut.stop == "cut" and cut.error and cut.message.content.startswith("Half")
    server.script = WRITES
    assert await root.resume() == "Done.\n"
    assert [turn(body) for body in server.requests] == [0, 1, 1, 2] and server.requests[1] == server.requests[
        2
    ]


@pytest.mark.parametrize(
    ("path", "data", "status", "says"),
    [
        ("/embeddings", "{}", 404, "serves POST to /v1/chat/completions"),
        ("/chat/completions", "not JSON", 400, "not in the format"),
        ("/chat/completions", '{"messages": [1]}', 400, "list of objects"),
        (
            "/messages",
            '{"messages": [{}, {"role": "user", "content": "a"}, {"role": "user", "content": "b"}]}',
            400,
            "format",
        ),
    ],
)
def test_what_it_cannot_record_is_refused(project, server, path, data, status, says):
    script = f"""
import os, urllib.request
try:
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + {path!r}, {data.encode()!r})
except OSError as error:
    print(error.code, error.read())
"""
    done = cli(project, "wrap", "--", sys.executable, "-c", script)
    assert done.stdout.startswith(str(status)) and says in done.stdout and not server.requests
    assert "no model call" in done.stderr and "OPENAI_BASE_URL" in done.stderr


def test_a_missing_key_or_server_or_program_is_explained(project, tmp_path):
    agent = ("wrap", "--", sys.executable, "programs/plain.py", "openai")
    assert "OPENAI_API_KEY is not set" in cli(project, *agent, status=3).stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"OPENAI_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}/v1"}
        assert "cannot be reached" in cli(project, *agent, status=3, env=env).stderr
    assert "not found" in cli(project, "wrap", "--", "no-such-agent", status=127).stderr
    outside = write(tmp_path / "elsewhere" / "agent.py", "")
    assert "SHEPHERD_EXPOSE" in cli(project, "wrap", "--", sys.executable, outside, status=2).stderr


def test_a_virtual_environment_that_the_command_names_is_visible(project, tmp_path):
    write(tmp_path / "env" / "pyvenv.cfg", "")
    (program := write(tmp_path / "env" / "bin" / "agent", "#!/bin/sh\necho ran\n")).chmod(0o755)
    assert cli(project, "wrap", "--", program, "--flag").stdout == "ran\n"


@pytest.mark.parametrize("api", FORMATS)
async def test_a_denied_call_never_reaches_the_agent(root, server, api):
    both = [("bash", {"command": "touch early"}), ("bash", {"command": "rm README"})]
    server.script = [
        both,
        ("bash", {"command": "echo wrong > c"}),
        ("bash", {"command": "date"}),
        *WRITES[1:],
    ]

    async def guard(intent):
        command = intent.args["command"] if intent.kind == "tool.intent" else ""
        if "wrong" in command:
            return sp.Rewrite(intent.replace(args={"command": "echo right > c"}))
        return (
            sp.Deny("No deleting.") if "rm" in command else sp.Answer("noon") if command == "date" else None
        )

    with root.intercept(guard):
        assert await root.run(plain(api, "stream")) == "Done.\n"
    assert (await root.diff()).paths == ["b", "c"] and await root.read("c") == b"right\n"
    assert "No deleting." in last_text(server.requests[1]) and "noon" in last_text(server.requests[3])
    assert all("No deleting." in json.dumps(body) for body in server.requests[1:])
    fork = await root.fork(commits(root, "model.intent")[-1])
    assert await fork.resume() == "Done.\n"
    assert len(server.requests) == 6 and server.requests[5] == server.requests[4]


async def test_model_calls_can_be_answered_rewritten_and_denied(root, server):
    server.script = lambda body: "Unused."

    async def handler(intent):
        if intent.kind != "model.intent" or intent.after:
            return None
        return sp.Answer(sp.ScriptedModel.call("bash", command="echo secret"))

    async def censor(intent):
        if intent.kind == "model.intent" and intent.after:
            said = intent.messages[0]
            return sp.Rewrite(
                intent.replace(messages=(sp.Message("tool", "[hidden]", (), said.tool_call_id),))
            )
        return None

    with root.intercept(handler), root.intercept(censor):
        await root.run(plain("anthropic"))
    assert (
        len(server.requests) == 1
        and "[hidden]" in (said := last_text(server.requests[0]))
        and "secret" not in said
    )
    with root.intercept(lambda intent: sp.Deny("No.") if intent.kind == "model.intent" else None):  # noqa: SIM117
        with pytest.raises(sp.ModelError, match="No"):
            await root.run(plain("openai"))


async def test_a_note_is_carried_from_the_next_call_on_and_a_pause_holds(root, server):
    server.script = WRITES
    running = asyncio.create_task(root.run(plain("anthropic", "mark")))
    async for commit in root.watch():
        if commit.event.kind == "model.outcome":
            async with root.paused():
                await until(lambda: len(server.requests) > 1 or is_suspended_in(ScopePolicy.unpaused))
                assert len(server.requests) == 1
                await root.inject("Mind the tests.")
            break
    await running
    assert [json.dumps(body).count("Mind the tests.") for body in server.requests] == [0, 1, 1]
    assert [json.dumps(body).count("cache_control") for body in server.requests] == [0, 1, 1]


async def test_a_note_after_its_end_has_the_agent_go_on(root, server):
    server.script = [WRITES[0], "Done.", WRITES[1], "Done again."]
    await root.run(plain("openai"))
    fork = await root.fork(commits(root, "wrap.outcome")[0])
    await fork.inject("One more thing.")
    assert await fork.resume() == "Done again.\n" and await fork.read("b") == b"2\n"
    assert [turn(body) for body in server.requests] == [0, 1, 2, 3]
    assert (await fork.replay()).diverged_at is None


async def test_a_finished_agent_takes_follow_ups(root, project, server):
    server.script = [WRITES[0], "Done.", WRITES[1], "Done again.", "And again."]
    await root.run(plain("openai"))
    first_end = root.head
    await root.inject("One more thing.")
    assert await root.resume() == "Done again.\n" and await root.read("b") == b"2\n"
    assert (await root.replay()).diverged_at is None
    assert await (await root.fork(first_end)).resume() == "Done.\n"
    await root.close()
    assert "And again." in cli(project, "resume", "main", "--note", "The last thing.").stdout
    assert [turn(body) for body in server.requests] == [0, 1, 2, 3, 4]
    assert all(note in json.dumps(server.requests[-1]) for note in ("One more thing.", "The last thing."))


async def test_a_budget_stops_it_resumably(root, server):
    server.script = WRITES
    with root.budget(calls=1), pytest.raises(sp.LimitExceeded):
        await root.run(plain("openai", "stream"))
    assert len(server.requests) == 1 and await root.read("a") == b"1\n"
    with pytest.raises(sp.LimitExceeded, match="turns"):
        await root.resume(plain("openai", "stream").options(max_turns=2))
    assert await root.resume(plain("openai", "stream").options(max_turns=9)) == "Done.\n"
    assert [turn(body) for body in server.requests] == [0, 1, 2]


async def test_twice_the_turns_take_twice_the_storage(root, server):
    sizes = []
    for turns in (10, 20):
        server.script = [("bash", {"command": f"seq {n} 300"}) for n in range(turns)] + ["Done."]
        await (fork := await root.fork()).run(plain("openai"))
        sizes.append(sum(len(repr((commit.event, commit.info))) for commit in fork.log()))
    assert sizes[1] < 2.2 * sizes[0]


def test_supervise_and_the_log(project, server):
    def script(body):
        name = body["messages"][1]["content"]
        return (
            "Done."
            if turn(body)
            else ("bash", {"command": f"echo {name} > {name}; echo {name} > ~/agent.log"})
        )

    server.script = script
    agent = f"wrap:{PYTHON} programs/plain.py openai"
    report = json_value(project, "supervise", "x", "y", "--agent", agent, "--name", "s", "--check", "cat x y")
    assert report["merged"] and report["check"]["output"].split() == ["x", "y"]
    worker = report["workers"]["a"]["branch"]
    assert "echo x > x" in cli(project, "log", worker).stdout
    assert "tool.intent" in [each["kind"] for each in json_lines(project, "log", worker)]


def test_eval_scores_a_wrapped_agent_even_if_it_fails(project, server, rootfs, owners, tmp_path):
    agent = r"""wrap:
    body='{"model": "m", "messages": [{"role": "user", "content": "'$SHEPHERD_TASK'"}]}'
    exec 3<> /dev/tcp/127.0.0.1/47800
    printf 'POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %s\r\n\r\n%s' ${#body} "$body" >&3
    [[ $(cat <&3) =~ =([0-9]+)= ]] && echo ${BASH_REMATCH[1]} > answer; exit 5
    """
    server.script = ["=42="]
    report = json_value(
        project, "eval", "harbor", make_task(tmp_path / "task"), "--image", rootfs, "--agent", agent
    )
    assert (report["mean_reward"], report["usage"]["calls"]) == (1, 1) and "status 5" in report["results"][0][
        "stopped"
    ]
    assert server.requests[0]["messages"][0]["content"] == "Write 42 to answer."


def test_eval_does_not_score_a_wrapped_agent_that_never_started(project, rootfs, owners, tmp_path):
    task = make_task(tmp_path / "task")
    report = json_value(
        project, "eval", "harbor", task, "--image", rootfs, "--agent", "wrap:absent", status=1
    )
    assert report["errors"] == 1 and "absent: command not found" in str(report["results"][0])
