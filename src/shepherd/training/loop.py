"""The training loop: sample trees, step, evaluate and save."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from shepherd.errors import InvalidValue
from shepherd.extras import needed
from shepherd.meta import provenance
from shepherd.meta.cases import Case
from shepherd.meta.treerl import Batch, Credit, Sampler
from shepherd.meta.treerl.sampler import refuse_canaries
from shepherd.meta.validation import key_of
from shepherd.runtime.executor import Executor
from shepherd.runtime.opening import open as open_scope
from shepherd.runtime.task import Task, as_task
from shepherd.trace.layout import PathLike
from shepherd.trace.storage.objects import digest
from shepherd.training import backends
from shepherd.training.backends import Backend
from shepherd.training.curves import plot
from shepherd.training.dashboards import dashboard
from shepherd.training.directory import Figures, RunDirectory, recorded_credit
from shepherd.training.export import to_parquet
from shepherd.training.settings import CHANGEABLE, Settings

_OF_THE_SAMPLER = ("roots", "branches", "choose", "suggest", "command_timeout", "keep")


@dataclass
class _Training:
    settings: Settings
    run: RunDirectory
    backend: Backend
    sampler: Sampler
    tasks: Sequence[Case]
    held_out: Sequence[Case]
    _ahead: asyncio.Task[tuple[Batch, float]] | None = None
    """The next step's batch, if it is being sampled already."""

    def _tasks_of(self, step: int) -> list[Case]:
        """Each pass over the tasks has an order of its own, which depends on the seed alone."""
        count, size = len(self.tasks), min(self.settings.tasks_per_step, len(self.tasks))
        places = (divmod(number, count) for number in range((step - 1) * size, step * size))
        return [Random(f"{self.settings.seed}/{lap}").sample(self.tasks, count)[at] for lap, at in places]

    async def _sample(self, step: int) -> tuple[Batch, float]:
        """The step's batch, and the seconds that it took."""
        started, seed = time.monotonic(), self.settings.seed * 1_000_000 + step
        async with self.backend.sampling() as policy:
            batch = await self.sampler.sample(self._tasks_of(step), seed=seed, policy=policy)
        return batch, time.monotonic() - started

    async def _step(self, earlier: Figures) -> Figures:
        number, started = earlier["step"] + 1, time.monotonic()
        batch, sampling_seconds = await (self._ahead or self._sample(number))
        tokens, self._ahead = earlier["tokens"] + batch.generated, None
        if self.backend.overlaps and not self.settings.is_over(number, tokens):
            self._ahead = asyncio.create_task(self._sample(number + 1))
        sequences, sampled = batch.sequences(), time.monotonic()
        if self.settings.parquet:
            folder = self.run.path / "batches"
            folder.mkdir(exist_ok=True)
            to_parquet(sequences, folder / f"{number:06}.parquet")
        return {
            "step": number,
            "tokens": tokens,
            "reward": batch.mean_reward,
            "rollouts": len(batch.rollouts),
            "errors": len(batch.errors),
            "off_policy": sum(rollout.off_policy for rollout in batch.rollouts),
            **await self.backend.update(sequences),
            "sampling_seconds": sampling_seconds,
            "update_seconds": time.monotonic() - sampled,
            "seconds": time.monotonic() - started,
            **({"first_error": batch.errors[0].error} if batch.errors else {}),
        }

    async def _finish(self, figures: Figures) -> None:
        """Evaluate and save, as far as those are due at this step."""
        settings, step = self.settings, figures["step"]
        is_last = settings.is_over(step, figures["tokens"])
        if self.held_out and (is_last or step % settings.eval_every == 0):
            async with self.backend.sampling() as policy:
                batch = await self.sampler.evaluate(self.held_out, seed=settings.seed, policy=policy)
            figures |= {"held_out": batch.mean_reward, "held_out_errors": len(batch.errors)}
        self.run.history.append(figures)
        if is_last or step % settings.save_every == 0:
            async with self.backend.saving(folder := self.run.new_checkpoint()):
                self.run.make_latest(folder)
        if is_last or step % settings.eval_every == 0:
            plot({"tree" if settings.branches else "flat": [self.run.history]}, self.run.path / "curves.png")

    async def to_the_end(self, on_step: Callable[[Figures], None]) -> None:
        history = self.run.history
        try:
            while not history or not self.settings.is_over(history[-1]["step"], history[-1]["tokens"]):
                figures = await self._step(history[-1]) if history else {"step": 0, "tokens": 0}
                await self._finish(figures)
                on_step(figures)
        finally:
            if self._ahead is not None:
                self._ahead.cancel()
                await asyncio.gather(self._ahead, return_exceptions=True)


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
    executor: Executor | None = None,
    **opening: Any,
) -> list[Figures]:
    """Train a LoRA adapter on `model`, an hf:NAME or tinker:NAME, and give the figures of each step.

    `out/latest` is the result. If `out` holds a run with the same settings, that is carried on. `executor` runs the
    rollouts, by default `settings.jobs` at a time on this machine. `opening`, such as `network`, goes to `sp.open`.
    """
    settings, agent = settings or Settings(), as_task(agent)
    backends.check(model, settings, is_remote=executor is not None and executor.is_remote)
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
    needed("matplotlib", "train")
    if settings.parquet:
        needed("pyarrow", "train")

    usual = "siblings" if settings.prefix_weight == 1 else "paper"
    credit = settings.credit or recorded_credit(Path(os.fsdecode(out))) or usual
    settings = replace(settings, credit=credit)
    data = {"tasks": key_of(list(tasks)), "held_out": key_of(list(held_out))}
    made_with = {"versions": provenance.versions(), "agent": provenance.of_task(agent), "data": data}
    config = _fixed_config(model.removeprefix("hf:"), agent, settings, tasks=tasks, held_out=held_out)
    run = RunDirectory(Path(os.fsdecode(out)), config, made_with)
    backend = await backends.backend_for(model, settings)
    try:
        # The branch is the run's lock too: a second process finds it busy.
        async with open_scope(
            run.work, branch="train", model=backend.policy, store=run.work / ".shepherd", **opening
        ) as scope:
            sampler = Sampler(
                scope,
                agent.options(temperature=settings.temperature),
                model=settings.advisor,
                executor=executor or Executor(settings.jobs),
                credit=Credit(credit, settings.prefix_weight),
                **{key: getattr(settings, key) for key in _OF_THE_SAMPLER},
            )
            await backend.start(run.latest if run.history else None)
            with dashboard(settings.report_to, run.path, config, len(run.history)) as report:

                def announce(figures: Figures) -> None:
                    report(figures)
                    on_step(figures)

                await _Training(settings, run, backend, sampler, tasks, held_out).to_the_end(announce)
    finally:
        await backend.close()
    return run.history
