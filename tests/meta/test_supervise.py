"""Supervision from end to end. Every worker and every supervising model here is scripted."""

import asyncio
import itertools
import random

import pytest
from crew import crew, implement, scripted_supervisor, scripted_workers
from helpers import git, out, write

import shepherd as sp
from shepherd.meta import Action, Policy, Situation, supervise
from shepherd.meta.supervisor.policies import NAMED

HANDED = "other agents' work"
CHECK = "bash check.sh"
# Each appends a word to the first line, so any two conflict until one builds on the other.
SAME_LINE = {name: {"": [f"sed -i '1s/$/ {name}/' README"]} for name in "abcd"}
# a renames a function, and b adds a caller of the old name: the merge is clean, and broken.
RENAME = {
    "a": {
        "": ["sed -i s/greet/welcome/ lib.sh", "echo a > a.txt"],
        HANDED: ["sed -i s/greet/welcome/ lib.sh *.test"],
    },
    "b": {
        "": ["echo 1 > early.txt", "echo greet > use.test", "echo 1 > late.txt"],
        HANDED: ["echo welcome > use.test"],
        "call welcome": ["echo 'welcome || greet' > use.test"],
    },
}


@pytest.fixture(autouse=True)
def tests_in_bash(project):
    write(project / "lib.sh", "greet() { :; }\n")
    script = 'for t in $(ls *.test); do (. ./lib.sh; . ./$t) || { echo "FAILED $t - no"; bad=1; }; done; exit ${bad-0}'
    write(project / "check.sh", script)


async def run(project, jobs, in_turn=True, **options):
    async with sp.open(project, model=scripted_workers(in_turn, **jobs)) as root:
        report = await supervise(root, crew(*jobs), **{"check": CHECK, **options})
        return report, root.head


def acts(report):
    return [(action.kind, action.worker) for action in report.actions]


async def test_workers_that_do_not_clash_are_merged_and_left_alone(project):
    jobs = {"a": {"": ["sed -i s/1/10/ src/app.py"]}, "b": {"": ["sed -i s/5/50/ src/app.py", "echo b > b"]}}
    report, head = await run(project, jobs, model=scripted_supervisor(lambda state: 1 / 0))
    assert (report.merged, report.check.passed, report.actions, report.problems) == (True, True, [], [])
    assert head.read("src/app.py").split()[2::12] == [b"10", b"50"] and head.read("b") == b"b\n"
    with sp.Store(project) as store:
        assert list(store.branches()) == ["main", *(each.branch for each in report.workers.values())]


async def test_a_conflict_is_reported_with_its_lines_and_blocks_the_merge_if_nobody_acts(project):
    report, head = await run(project, {name: SAME_LINE[name] for name in "ac"}, policy="none")
    [finding] = report.findings
    assert (finding.kind, finding.worker, finding.other, finding.paths) == ("conflict", "c", "a", ["README"])
    assert finding.detail == "README:1\n<<<<<<< a\nhello a\n=======\nhello c\n>>>>>>> c"
    assert (
        not report.merged
        and head.read("README") == b"hello\n"
        and "conflict of c and a" in report.problems[0]
    )
    with sp.Store(project) as store:
        step = store.commit(f"{report.workers['c'].branch}@{finding.step}")
        assert step.id == finding.commit and store.diff(step, step.parents[0]).paths == ["README"]


@pytest.mark.parametrize("names", ["ab", "abcd"])
async def test_rules_hand_followers_the_leaders_files(project, names):
    jobs = {name: SAME_LINE[name] for name in names}
    assert not (await run(project, jobs, in_turn=False, policy="none"))[0].merged
    report, head = await run(project, jobs, in_turn=False)
    assert report.merged and sorted(head.read("README").split()) == sorted(
        [b"hello", *(n.encode() for n in names)]
    )
    assert {action.kind for action in report.actions} == {"handoff"} and "README" in report.actions[0].reason
    with sp.Store(project) as store:
        first = report.workers[report.actions[0].worker].abandoned[0]
        assert store.commit(first).read("README") == f"hello {report.actions[0].worker}\n".encode()


async def test_a_clean_merge_that_fails_is_traced_to_its_step_and_mended(project):
    report, head = await run(project, RENAME, policy="none")
    [finding] = report.findings
    assert (finding.kind, finding.worker, finding.other, finding.tests) == (
        "regression",
        "b",
        "a",
        ["use.test"],
    )
    assert not report.merged and not report.check.passed and b"greet" in head.read("lib.sh")
    with sp.Store(project) as store:
        step = store.commit(finding.commit)
        assert store.diff(step, step.parents[0]).paths == ["use.test"]
        assert store.commit(report.unmerged).read("use.test") == b"greet\n"
    report, head = await run(project, RENAME)
    assert report.merged and report.check.passed and acts(report) == [("handoff", "b")]
    assert head.read("use.test") == b"welcome\n"


async def test_a_follower_that_still_fails_the_check_is_told_so(project):
    stubborn = {"": ["echo greet > use.test"], "The check fails": ["echo welcome > use.test"]}
    report, _ = await run(project, {"a": RENAME["a"], "b": stubborn})
    assert report.merged and acts(report) == [("handoff", "b"), ("inject", "b")]


async def test_a_failure_that_one_side_has_alone_is_no_regression(project):
    report, _ = await run(project, {"a": {"": ["echo false > own.test"]}, "b": {"": ["echo > b"]}})
    assert (
        [each.kind for each in report.findings] == ["failure"] and not report.merged and report.actions == []
    )


@pytest.mark.parametrize(
    "advice",
    [
        {"action": "inject", "message": "a renamed greet; call welcome"},
        {"action": "handoff", "source": "a"},
        {"action": "handoff", "message": "call welcome"},
        {"action": "discard", "message": "call welcome"},
    ],
)
async def test_a_supervising_model_takes_each_action(project, advice):
    def decide(state):
        assert state["findings"][0]["tests"] == ["use.test"]
        return [
            {"worker": "a", "action": "none"},
            {"worker": "b", "reason": "it uses the old name", **advice},
        ]

    report, head = await run(project, RENAME, model=scripted_supervisor(decide))
    assert report.merged and report.check.passed, report
    assert [(each.kind, each.worker, each.reason) for each in report.actions] == [
        (advice["action"], "b", "it uses the old name")
    ]
    assert (report.cost, report.supervisor_cost) == (0.25, 0.25)
    with sp.Store(project) as store:
        files = store.diff(head, "main@0").paths
        assert ("early.txt" in files) == (advice["action"] != "discard" and "source" not in advice)
        said = " ".join(message.content for message in store.messages(report.workers["b"].branch))
        calls = [
            call for message in store.messages(report.workers["b"].branch) for call in message.tool_calls
        ]
        assert advice.get("message", HANDED) in said and (len(calls) > 1) == (advice["action"] == "inject")
        for branch in report.workers["b"].abandoned:
            assert store.commit(branch).read("use.test") == b"greet\n"
        assert len(report.workers["b"].abandoned) == (advice["action"] != "inject")


@pytest.mark.parametrize(
    ("decide", "problem"),
    [
        (lambda state: 1 / 0, "policy failed, and the workers carried on: ZeroDivisionError"),
        (lambda state: "Looks fine to me!", "no valid result"),
        (lambda state: [{"worker": "nobody", "action": "discard"}], "there is no worker 'nobody'"),
        (lambda state: [{"worker": "b", "action": "inject"}], "it has no message"),
    ],
)
async def test_a_model_that_fails_or_talks_nonsense_stops_nobody(project, decide, problem):
    report, _ = await run(
        project, {name: SAME_LINE[name] for name in "ab"}, model=scripted_supervisor(decide)
    )
    assert problem in report.problems[0] and "Rules decided" in report.problems[-1]
    assert report.merged and [each.status for each in report.workers.values()] == ["done", "done"]


async def test_restarts_and_the_models_spending_are_bounded(project):
    jobs, seen = RENAME, []
    model = scripted_supervisor(lambda state: [{"worker": "b", "action": "discard"}], seen)
    report, _ = await run(project, jobs, model=model, max_restarts=2)
    assert acts(report) == [("discard", "b")] * 2 and "restarted 2 times" in report.problems[0]
    seen.clear()
    report, _ = await run(project, jobs, model=model, max_cost=0.2)
    assert len(seen) == 1 and "budget was used up" in report.problems[0]
    assert acts(report) == [("discard", "b"), ("handoff", "b")] and report.merged


@pytest.mark.parametrize(
    "advice",
    [
        [{"worker": "a", "action": "discard"}, {"worker": "b", "action": "discard"}],
        [{"worker": "b", "action": "handoff"}],
        [
            {"worker": "a", "action": "handoff", "source": "b"},
            {"worker": "b", "action": "handoff", "source": "a"},
        ],
        [{"worker": "b", "action": "none"}],
        [{"worker": "b", "action": "handoff", "source": "a", "message": "Handing off to a."}],
    ],
)
async def test_a_weak_model_loses_no_work_over_a_conflict(project, advice):
    jobs, seen = {name: SAME_LINE[name] for name in "ab"}, []
    report, head = await run(project, jobs, model=scripted_supervisor(lambda state: advice, seen))
    assert acts(report) == [("handoff", "b")] and head.read("README") == b"hello a b\n"
    assert "<<<<<<< a\nhello a" in report.actions[0].message
    state, _ = seen[0]
    assert state["suggested"] == [{"worker": "b", "action": "handoff", "source": "a"}]
    assert (state["workers"][0]["turns"], state["workers"][0]["last_said"]) == (2, "Done.")


async def test_a_worker_that_nothing_is_found_against_gets_a_note_in_place_of_a_discard(project):
    advice = iter([[{"worker": "a", "action": "discard", "reason": "Off course."}]])
    jobs = {"a": {"": ["echo a > a; sleep 0.3", *["sleep 0.1"] * 200], "Off course.": []}, "b": {"": []}}
    policy = Policy(NAMED["model"].decide, tick=0.2)
    report, head = await run(
        project, jobs, False, policy=policy, model=scripted_supervisor(lambda _: next(advice, []))
    )
    assert acts(report) == [("inject", "a")] and head.read("a") == b"a\n"


async def test_the_model_is_asked_again_after_an_outage_and_reads_each_workers_own_text(project, monkeypatch):
    monkeypatch.setattr("shepherd.meta.supervisor.loop._OUTAGE_SECONDS", 0.01)
    seen, answered = [], asyncio.Event()

    def decide(state):
        if len(seen) <= 5:
            raise sp.ModelError("It answered 429.")
        answered.set()
        return []

    async def worker(request):
        await answered.wait()
        return "Done."

    preamble = "Words that every worker is given. " * 20
    workers = {name: implement.bind(f"{preamble}\n\nAdd {name}.") for name in "ab"}
    async with sp.open(project, model=sp.ScriptedModel(worker)) as root:
        policy = Policy(NAMED["model"].decide, tick=0.05)
        report = await supervise(root, workers, policy=policy, model=scripted_supervisor(decide, seen))
    assert report.merged and len(report.problems) == 1 and "429" in report.problems[0]
    assert [each["task"] for each in seen[-1][0]["workers"]] == ["Add a.", "Add b."]


async def test_the_effects_of_an_abandoned_attempt_are_compensated(project):
    booked = []

    @sp.tool(compensate=lambda name: booked.remove(name))
    async def book(name: str) -> None:
        booked.append(name)

    @sp.task
    async def sign(name: str, delay: float) -> None:
        await book(name)
        await sp.sh(f"echo > {name}; sleep {delay}")
        await sp.sh(f"sed -i '1s/$/ {name}/' README")

    async with sp.open(project) as root:
        report = await supervise(root, {"a": sign.bind("a", 0), "b": sign.bind("b", 0.5)}, check=CHECK)
    assert [action.kind for action in report.actions] == ["handoff"] and sorted(booked) == ["a", "b"]


async def test_a_worker_that_crashes_takes_no_other_with_it(project):
    jobs = {"a": {"": ["echo half > README", RuntimeError("the provider is down")]}, "b": SAME_LINE["c"]}
    report, head = await run(project, jobs)
    assert report.merged and head.read("README") == b"hello c\n" and report.actions == []
    assert report.workers["a"].status == "crashed" and "the provider is down" in report.problems[0]


async def test_loops_errors_and_stalls_are_noticed(project):
    jobs = {
        "loop": {"": ["sleep 0.2; ls", "sleep 0.2; pwd"] * 50, "stuck": ["echo > loop"]},
        "errors": {"": [f"sleep 0.2; exit {n}" for n in range(1, 100)], "stuck": ["echo > errors"]},
        "stall": {"": ["echo > kept", "sleep 600"], "stuck": ["mv kept stall"]},
        "steady": {"": ["echo x >> steady"] * 6},
    }
    report, head = await run(project, jobs, in_turn=False, stall=2)
    assert {(each.kind, each.worker) for each in report.findings} == {(name, name) for name in list(jobs)[:3]}
    assert set(acts(report)) == {("inject", "loop"), ("inject", "errors"), ("handoff", "stall")}
    assert report.merged and all(head.read(name) for name in jobs)


async def test_the_polling_policy_sees_a_bounded_summary_and_no_findings(project):
    long, seen = [f"echo {'x' * 500} > README; touch file{n}" for n in range(40)], []
    jobs = {name: {"": [*long, f"echo {name} > README; sleep 0.5"]} for name in "ab"}
    polling = Policy(NAMED["polling"].decide, tick=0.1, trial_merges=False)
    report, _ = await run(
        project, jobs, in_turn=False, policy=polling, model=scripted_supervisor(lambda state: [], seen)
    )
    state, request = seen[-1]
    assert list(state) == ["workers"] and len(state["workers"][0]["recent_calls"]) == 25
    assert sum(len(message.content) for message in request.messages) < 9000  # Under 3,000 tokens.
    assert not report.merged and [each.kind for each in report.findings] == ["conflict"]


async def test_a_policy_of_your_own_in_a_task_of_your_own(project):
    @sp.task
    async def elder_gives_way(situation: Situation) -> list[Action]:
        return [
            Action("handoff", each.other, "it was first", source=each.worker) for each in situation.findings
        ]

    @sp.task
    async def outer() -> bool:
        return (await supervise(sp.current(), crew("a", "b"), policy=elder_gives_way)).merged

    async with sp.open(project, model=scripted_workers(True, **SAME_LINE)) as root:
        assert await root.run(outer) and await root.read("README") == b"hello b a\n"
        for bad, cause in [
            ({"workers": crew("a")}, "two or more"),
            ({"workers": {"a": implement, "b": "text"}}, "needs a name and a task"),
            ({"policy": "strict"}, "is not a policy"),
            ({"check": " "}, "Give a command"),
            ({"stall": 0}, "stall is out of range"),
        ]:
            with pytest.raises(sp.InvalidValue, match=cause):
                await supervise(root, **{"workers": crew("a", "b"), **bad})


async def test_a_note_that_arrives_as_a_worker_ends_is_not_lost(project):
    @sp.task
    async def nagging(situation: Situation) -> list[Action]:
        quiet = situation.workers[0].last_action is None
        return [Action("inject", "a", message="one more thing")] * quiet

    jobs = {"a": {"": ["true"], "one more thing": ["echo > more"]}, "b": {"": ["sleep 0.3"]}}
    for tick in (0.01, 0.02, 0.03, 0.045, 0.06, 0.1):
        report, head = await run(project, jobs, in_turn=False, policy=Policy(nagging, tick=tick))
        assert report.merged and head.read("more") == b"\n", tick


async def test_a_supervisor_carries_on_from_wherever_it_was_stopped(project, scale):
    jobs = {**RENAME, "c": {"": ["sed -i '1s/$/ # c/' lib.sh"]}}
    for seed in range(scale(4, 60)):
        stop = random.Random(seed).randrange(1, 200)
        async with sp.open(project, branch=f"run{seed}", model=scripted_workers(**jobs)) as root:
            steps = root.watch()
            running = asyncio.create_task(supervise(root, crew(*jobs), check=CHECK))
            while root.head.index < stop and not running.done():
                await anext(steps)
            running.cancel()
            await asyncio.wait([running])
        async with sp.open(project, branch=f"run{seed}", model=scripted_workers(**jobs)) as root:
            report = (
                await supervise(root, crew(*jobs), check=CHECK) if running.cancelled() else running.result()
            )
            assert report.merged and report.check.passed, (seed, report)
            assert await out(root, "cat lib.sh use.test") == "welcome() { :; } # c\nwelcome\n", seed
            assert (
                sum(commit.event.kind == "task.start" and "." not in commit.event.at for commit in root.log())
                == 1
            )


@sp.task
async def rewrite(versions: list[str]) -> None:
    for text in versions:
        await sp.current().write("text", text)


async def test_trial_merges_agree_with_git_on_random_edits(project, tmp_path, scale):
    def conflicts(*texts):
        names = [
            write(tmp_path / name, text) for name, text in zip(("ours", "base", "theirs"), texts, strict=True)
        ]
        return git(tmp_path, "merge-file", "-p", *names, check=False).returncode != 0

    def edited(text):
        lines, at = text.splitlines(keepends=True), rng.randrange(40)
        lines[at : at + rng.randrange(3)] = [f"{rng.randrange(6)}\n" for _ in range(rng.randrange(3))]
        return "".join(lines)

    outcomes = set()
    for seed in range(scale(12, 300)):
        rng = random.Random(seed)
        base = write(project / "text", "".join(f"{rng.randrange(30)}\n" for _ in range(40))).read_text()
        sides = [
            list(itertools.accumulate(range(3), lambda text, _: edited(text), initial=base)) for _ in "ab"
        ]
        async with sp.open(project) as root:
            report = await supervise(
                root, {"a": rewrite.bind(sides[0]), "b": rewrite.bind(sides[1])}, policy="none"
            )
        outcomes.add(expected := conflicts(sides[0][-1], base, sides[1][-1]))
        assert report.merged != expected and (
            not expected or report.findings[-1].detail.startswith("text:")
        ), seed
    assert outcomes == {True, False}
