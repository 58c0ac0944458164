"""A task that dies after one of its operations took effect, but before the outcome was recorded."""

from contextlib import contextmanager

import pytest

import shepherd as sp
from shepherd.engine.run import Step


class Crash(BaseException):
    pass


@contextmanager
def crashing_after(op, **args):
    finish = Step.finish

    def crash_or_finish(step, *rest, **options):
        if getattr(step.intent, "op", "") == op and args.items() <= step.intent.args.items():
            raise Crash
        finish(step, *rest, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Step, "finish", crash_or_finish)
        yield


@sp.task
async def apply_twice_and_undo() -> list[list[str]]:
    child, reports = await sp.current().fork(), []
    for name in ("first", "second"):
        await child.write(name, "text\n")
        reports.append(await child.apply(ignored=name == "second"))
    reports.append(await child.apply(undo=True))
    return [report.paths for report in reports]


@pytest.mark.parametrize("args", [{"ignored": True}, {"undo": True}])
async def test_an_apply_or_its_undoing_is_reported_and_not_repeated(project, args):
    async with sp.open(project) as root:
        with crashing_after("apply", **args):
            await root.run(apply_twice_and_undo)
    async with sp.open(project, branch="main") as root:
        assert await root.resume() == [["first"], ["second"], ["second"]]
    assert (project / "first").exists() and not (project / "second").exists()


@sp.tool
async def send_mail() -> None:
    """Stands for what cannot be undone."""


@sp.task
async def step_back() -> list:
    child = await sp.current().fork(name="child-*")
    for text in ("one", "two"):
        await child.write("file", text)
    await child.emit(send_mail())
    before = child.head.id
    report = await child.revert(f"{child.name}@-5")
    lost = [effect.name for effect in report.irreversible]
    return [(await child.read("file")).decode(), report.previous == before, lost]


async def test_a_revert_is_reported_and_not_repeated(project):
    async with sp.open(project) as root:
        with crashing_after("revert"):
            await root.run(step_back)
    async with sp.open(project, branch="main") as root:
        assert await root.resume() == ["one", True, ["send_mail"]]
