"""`sp.load_task`: the source runs in a sandbox, and is otherwise a task like any other."""

import asyncio
import sys
import types

import pytest
from helpers import call, cli, commits, kinds, store_of

import shepherd as sp

HEAD = "import asyncio, dataclasses, os\nimport shepherd as sp\n"
FLOW = f'''{HEAD}
@dataclasses.dataclass
class Verdict:
    ok: bool
    words: list[str]

@sp.tool(tier="pure")
async def shout(text: str, times: int = 2) -> str:
    """Make it loud."""
    return text.upper() * times

@sp.task(tools=[shout])
async def judge(text: str) -> Verdict:
    """Judge the text."""

@sp.task
async def echo(word: str) -> str:
    return (await sp.sh(f"echo {{word}} | tee -a log")).stdout

@sp.task(temperature=0.5)
async def flow(word: str, n: int = 2) -> dict:
    print("printing does no harm")
    said = await asyncio.gather(*(echo(f"{{word}}{{i}}") for i in range(n)))
    verdict = await judge(await sp.ask("PROMPT"))
    assert isinstance(verdict, Verdict)
    return {{"said": said, "words": verdict.words, "log": (await sp.current().read("log")).decode()}}
'''
RESULT = {"said": ["w0\n", "w1\n"], "words": ["HIHI"], "log": "w0\nw1\n"}


def script(request):
    if not request.tools:
        return "hi"
    turns = [call("shout", text="hi"), call("finish", result={"ok": "perhaps"})]
    done = call("finish", result={"ok": True, "words": ["HIHI"]})
    return turns[request.turn] if request.turn < 2 else done


@pytest.fixture
async def scope(project):
    async with sp.open(project, model=sp.ScriptedModel(script)) as root:
        yield root


def body(*lines, signature="() -> str"):
    return sp.load_task(f"{HEAD}@sp.task\nasync def main{signature}:\n    " + "\n    ".join(lines), "main")


async def test_subtasks_agents_and_tools_work_and_resume(project, scope):
    assert await scope.run(sp.load_task(FLOW, "flow"), "w") == RESULT
    assert commits(scope, "model.intent")[0].event.settings["temperature"] == 0.5
    for commit in (commits(scope, "shell.outcome")[0], commits(scope, "tool.intent")[0]):
        assert await (await scope.fork(commit)).resume() == RESULT
    # A new process has only the trace to find the source in.
    assert "replays as recorded" in cli(project, "replay", "main").stdout


async def test_it_replays_the_record_of_the_same_code_run_in_process(scope, monkeypatch):
    source = FLOW.replace("Verdict:\n    ok: bool", "Verdict:\n    ok: bool | str = ''")
    source = source.replace("words: list[str]", "words: list[str] | None = None")
    monkeypatch.setitem(sys.modules, "trusted", module := types.ModuleType("trusted"))
    exec(source, vars(module))
    result = await scope.run(module.flow, "w")
    same = await scope.replay(sp.load_task(source, "flow"))
    assert (same.result, same.diverged_at) == (result, None)
    edited = await scope.replay(sp.load_task(source.replace("PROMPT", "OTHER"), "flow"), reuse=True)
    assert edited.diverged_at == commits(scope, "model.intent")[0]
    assert edited.result == result and edited.reused > 0


async def test_the_source_never_runs_outside_the_sandbox(project, scope, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "decoy-key")
    (tmp_path / "decoy").write_text("private")
    store = str(store_of(project))
    source = f"""{HEAD}
open({str(project / "README")!r}, "w").write("overwritten")
@sp.task
async def main() -> list:
    return [os.path.exists({str(tmp_path / "decoy")!r}), os.path.exists({store!r}), os.getenv("OPENAI_API_KEY")]
"""
    assert await scope.run(sp.load_task(source, "main")) == [False, False, None]
    assert (project / "README").read_bytes() == await scope.read("README") == b"hello\n"


async def test_it_reaches_only_what_it_was_handed(scope):
    for line, message in (
        ("await sp.current().apply()", "not open to a loaded task"),
        ("await sp.current().fork('main')", "cannot name commits"),
        ("await sp.current().fork(1)", "cannot name commits"),
        ("await sp.ask('x', model='hf:other')", "outside its sandbox"),
    ):
        with pytest.raises(sp.ShepherdError, match=message):
            await scope.run(body(line))


async def test_it_can_be_a_meta_agent_over_the_callers_task(scope):
    @sp.task
    async def worker(word: str, end: str) -> str:
        return (await sp.sh(f"echo {word}{end} | tee f")).stdout

    meta = body(
        "here = sp.current()",
        "forks = [await here.fork(), await here.fork(here.head)]",
        "said = await forks[0].run(worker, 'a')",
        "assert (await forks[0].diff()).paths == ['f'] and forks[0].log()[-1].read('f')",
        "await here.merge(forks[0])",
        "await forks[1].discard()",
        "return said + str(sp.random().random() < 1)",
        signature="(worker: sp.Task) -> str",
    )
    assert await scope.run(meta, worker.bind(end="!")) == "a!\nTrue"
    assert await scope.read("f") == b"a!\n"
    assert (await scope.replay()).diverged_at is None


async def test_errors_and_cancellation_cross_the_boundary(scope):
    with pytest.raises(KeyError, match="mine"):
        await scope.run(body("raise KeyError('mine')"))
    with scope.intercept(lambda intent: sp.Deny("no")):
        caught = body("try: await sp.sh('ls')", "except sp.Denied as error: return error.reason")
        assert await scope.run(caught) == "no"
    impatient = body(
        "try: await asyncio.wait_for(sp.sh('sleep 300'), 0.2)",
        "except TimeoutError: return (await sp.sh('echo on')).stdout",
    )
    assert await scope.run(impatient) == "on\n"
    assert "abort" in kinds(scope)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("os._exit(7)", sp.ShepherdError, "status 7"),
        ("while True: pass", sp.LimitExceeded, "time"),
        ("return 5", sp.InvalidValue, "result of main"),
        ("sp.sh.__globals__['guest']._write(b'junk\\n')", sp.ShepherdError, "not a request"),
    ],
)
async def test_a_guest_that_misbehaves_fails_only_its_task(scope, line, error, message):
    with pytest.raises(error, match=message):
        await scope.run(body(line).options(timeout=3 if "while" in line else None))
    assert (await scope.sh("true")).exit_code == 0


async def test_cancelling_stops_a_busy_guest(scope):
    running = asyncio.create_task(scope.run(body("await sp.sh('true')", "while True: pass")))
    while "shell.outcome" not in kinds(scope):
        await asyncio.sleep(0.01)
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() and kinds(scope)[-1] == "shell.outcome"


@pytest.mark.parametrize(
    ("source", "message"),
    [("def (", "not valid Python"), ("async def other(): ...", "It has: other"), (b"x", "as text")],
)
def test_bad_source_is_refused_at_once(source, message):
    with pytest.raises(sp.InvalidValue, match=message):
        sp.load_task(source, "main")


OPERATIONS = """
import shepherd as sp

@sp.task
async def child() -> str:
    return (await sp.sh("echo child")).stdout

@sp.task
async def everything() -> list:
    fork = await sp.current().fork()
    commits = fork.watch()

    async def guard(intent):
        return sp.Deny("No.") if intent.kind == "write.intent" else None

    with fork.intercept(guard), fork.budget(calls=1):
        try:
            await fork.write("a", "a")
        except sp.Denied as denial:
            seen = [denial.reason, (await anext(commits)).event.kind]
    async with fork.paused():
        fork.annotate(score=1)
    await sp.sleep(0.001)
    await fork.emit(sp.events.ShellIntent("touch broken"))
    await fork.run(child)
    replayed = await fork.replay()
    found = await fork.bisect("! test -e broken")
    bare = await fork.fork(without=["README"])
    listing = (await bare.sh("ls", user="")).stdout.split()
    return [*seen, replayed.result, replayed.diverged_at, found.event.kind, listing, (await fork.sync()).paths]
"""


async def test_a_loaded_task_has_the_operations_of_a_scope(root, project):
    (project / "new").write_text("new")
    expected = ["No.", "write.intent", "child\n", None, "shell.outcome", ["broken", "src"], ["new"]]
    assert await root.run(sp.load_task(OPERATIONS, "everything")) == expected
    assert await (await root.fork(root.log()[-2])).resume() == expected


async def test_a_loaded_task_cannot_sync_in_what_was_kept_from_it(root, project):
    source = """
import shepherd as sp

@sp.task
async def peek() -> str:
    fork = await sp.current().fork()
    try:
        await fork.sync(on_conflict="theirs")
    except sp.ShepherdError:
        pass
    return (await fork.sh("cat README")).stdout
"""
    bare = await root.fork(without=["README"])
    (project / "README").write_text("the answers\n")
    assert await bare.run(sp.load_task(source, "peek")) == ""
