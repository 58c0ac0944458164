"""The training loop: sample trees, step, evaluate and save."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from shepherd.errors import InvalidValue
from shepherd.extras import needed
from shepherd.meta import provenance
from shepherd.meta.cases import Case
from shepherd.meta.treerl import Sampler
from shepherd.meta.treerl.sampler import refuse_canaries
from shepherd.meta.validation import key_of
from shepherd.runtime.executor import Executor
from shepherd.runtime.opening import open as open_scope
from shepherd.runtime.task import Task, as_task
from shepherd.trace.layout import PathLike
from shepherd.trace.storage.objects import digest
from shepherd.training.curves import plot
from shepherd.training.dashboards import dashboard
from shepherd.training.directory import Figures, RunDirectory
from shepherd.training.export import to_parquet
from shepherd.training.settings import CHANGEABLE, Settings

if TYPE_CHECKING:
    from shepherd.training.learner import Learner


@dataclass
class _Training:
    settings: Settings
    run: RunDirectory
    learner: Learner
    sampler: Sampler
    tasks: Sequence[Case]
    held_out: Sequence[Case]

    def _tasks_of(self, step: int) -> list[Case]:
        """Each pass over the tasks has an order of its own, which depends on the seed alone."""
        count, size = len(self.tasks), min(self.settings.tasks_per_step, len(self.tasks))
        places = (divmod(number, count) for number in range((step - 1) * size, step * size))
        return [Random(f"{self.settings.seed}/{lap}").sample(self.tasks, count)[at] for lap, at in places]

    async def step(self, earlier: Figures) -> Figures:
        number, started = earlier["step"] + 1, time.monotonic()
        async with self.learner.sampling():
            batch = await self.sampler.sample(
                self._tasks_of(number), seed=self.settings.seed * 1_000_000 + number
            )
        sequences, sampled = batch.sequences(), time.monotonic()
        if self.settings.parquet:
            folder = self.run.path / "batches"
            folder.mkdir(exist_ok=True)
            to_parquet(sequences, folder / f"{number:06}.parquet")
        return {
            "step": number,
            "tokens": earlier["tokens"] + batch.generated,
            "reward": batch.mean_reward,
            "rollouts": len(batch.rollouts),
            "errors": len(batch.errors),
            "off_policy": sum(rollout.off_policy for rollout in batch.rollouts),
            **await asyncio.to_thread(self.learner.update, sequences),
            "sampling_seconds": sampled - started,
            "update_seconds": time.monotonic() - sampled,
            **({"first_error": batch.errors[0].error} if batch.errors else {}),
        }

    async def finish(self, figures: Figures) -> None:
        """Evaluate and save, as far as those are due at this step."""
        settings, step = self.settings, figures["step"]
        is_last = settings.is_over(step, figures["tokens"])
        if self.held_out and (is_last or step % settings.eval_every == 0):
            async with self.learner.sampling():
                batch = await self.sampler.evaluate(self.held_out, seed=settings.seed)
            figures |= {"held_out": batch.mean_reward, "held_out_errors": len(batch.errors)}
        self.run.history.append(figures)
        if is_last or step % settings.save_every == 0:
            self.run.checkpoint(self.learner.save)
        if is_last or step % settings.eval_every == 0:
            plot({"tree" if settings.branches else "flat": [self.run.history]}, self.run.path / "curves.png")


def _fixed_config(name: str, agent: Task, settings: Settings, **splits: Sequence[Case]) -> dict[str, Any]:
    fixed = {key: value for key, value in asdict(settings).items() if key not in CHANGEABLE}
    names = {
        key: digest(ascii([case.name for case in cases]).encode()).hex()[:12] for key, cases in splits.items()
    }
    options = {f"agent's {key}": value for key, value in agent.settings.items() if key != "tools"}
    return {"model": name, "agent": agent.name, **options, **fixed, **names}


async def train(
    model: str,
    agent: Task,
    tasks: Sequence[Case],
    out: PathLike,
    settings: Settings | None = None,
    *,
    held_out: Sequence[Case] = (),
    on_step: Callable[[Figures], None] = lambda _: None,
    **opening: Any,
) -> list[Figures]:
    """Train a LoRA adapter on `model`, an hf:NAME, and give the figures of each step. `out/latest` is the result.

    If `out` holds a run with the same settings, that is carried on. `opening`, such as `network`, goes to `sp.open`.
    """
    settings, agent = settings or Settings(), as_task(agent)
    provider, _, name = model.partition(":")
    if provider != "hf" or not name:
        raise InvalidValue(
            f"{model!r} cannot be trained here.",
            hint="Give hf:NAME, or hand its batches to your own trainer.",
        )
    if not tasks:
        raise InvalidValue("There are no tasks to train on.", hint="Give at least one.")
    if both := {case.name for case in tasks} & {case.name for case in held_out}:
        raise InvalidValue(
            f"{min(both)} is both a training task and a held-out one.", hint="Keep it in one of them."
        )
    if "model" in agent.settings:
        raise InvalidValue(
            f"{agent.name} names a model of its own.",
            hint="Remove that, so that it uses the one in training.",
        )
    refuse_canaries(tasks)
    needed("peft", "train")
    needed("matplotlib", "train")
    if settings.parquet:
        needed("pyarrow", "train")
    from shepherd.training.learner import Learner

    data = {"tasks": key_of(list(tasks)), "held_out": key_of(list(held_out))}
    made_with = {"versions": provenance.versions(), "agent": provenance.of_task(agent), "data": data}
    config = _fixed_config(name, agent, settings, tasks=tasks, held_out=held_out)
    run = RunDirectory(Path(os.fsdecode(out)), config, made_with)
    learner = await asyncio.to_thread(Learner, name, settings)
    try:
        # The branch is the run's lock too: a second process finds it busy.
        async with open_scope(
            run.work, branch="train", model=learner.policy, store=run.work / ".shepherd", **opening
        ) as scope:
            shape = {
                key: getattr(settings, key)
                for key in ("roots", "branches", "choose", "suggest", "command_timeout", "keep")
            }
            agent = agent.options(temperature=settings.temperature)
            sampler = Sampler(scope, agent, model=settings.advisor, executor=Executor(settings.jobs), **shape)
            training = _Training(settings, run, learner, sampler, tasks, held_out)
            if run.history:
                learner.restore(run.latest)
            with dashboard(settings.report_to, run.path, config, len(run.history)) as report:
                while not run.history or not settings.is_over(
                    run.history[-1]["step"], run.history[-1]["tokens"]
                ):
                    figures = (
                        await training.step(run.history[-1]) if run.history else {"step": 0, "tokens": 0}
                    )
                    await training.finish(figures)
                    report(figures)
                    on_step(figures)
    finally:
        await learner.policy.close()
    return run.history
