"""Evaluating an agent on a suite. The store is its only record: each trial is a branch, labelled as it goes."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from shepherd.engine.code import Definition
from shepherd.errors import BranchBusy, InvalidValue, explained
from shepherd.meta import provenance
from shepherd.meta.cases import for_branch
from shepherd.meta.concurrency import all_of
from shepherd.meta.validation import check_count, key_of
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.runtime.agent.task import prompted_agent
from shepherd.runtime.executor import Executor
from shepherd.runtime.scope import scope_of
from shepherd.runtime.session import Session
from shepherd.runtime.task import Task, as_task
from shepherd.sandbox.backends import chosen
from shepherd.sandbox.config import Network
from shepherd.sandbox.limits import Limits
from shepherd.sandbox.proxy.allowlist import checked_hosts
from shepherd.suites.example import Example, Suite, SuiteError, instructed
from shepherd.suites.report import Report, Trial
from shepherd.suites.trial import CONFIG, PLACE, SCORED, SPENT, SPOILT, Agent, run_trial
from shepherd.trace.branches import check_name
from shepherd.trace.commits import Commit
from shepherd.trace.layout import PathLike
from shepherd.trace.messages import Usage
from shepherd.trace.store import Store
from shepherd.workspace.branch import LiveBranch
from shepherd.workspace.policy import ScopePolicy

_IMPORTS_AT_ONCE = 2


def _described(value: object) -> object:
    """A value as plain data that stays the same from one process to the next, for a digest."""
    if isinstance(value, Commit):
        return value.tree
    if isinstance(value, Task):
        module = Path(value.file) if not value.ref.startswith("shepherd.") else None
        code = module.read_bytes() if module and module.is_file() else value.source()
        return [value.ref, code, _described(value.arguments), _described(value.settings)]
    if isinstance(value, Definition):
        return value.ref
    if dataclasses.is_dataclass(value):
        return {each.name: _described(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return sorted((name, _described(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    return registry.name_of(value) if hasattr(value, "complete") else value


def _digest(*values: object) -> str:
    return key_of(_described(values))


def check_agent(agent: Agent | None) -> Agent:
    if agent in ("oracle", "nop"):
        return agent
    task = prompted_agent() if agent is None else as_task(agent)
    trial = instructed(task, "An instruction.")
    try:
        trial.signature.decode({}, trial.arguments)
    except InvalidValue as error:
        raise InvalidValue(f"An agent is given the instruction, as text, and nothing else. {error}") from None
    return task


class Evaluation:
    def __init__(
        self,
        session: Session,
        examples: Sequence[Example],
        agent: Agent,
        model: ModelLike | None,
        name: str | None,
    ) -> None:
        if len({example.name for example in examples}) < len(examples):
            raise SuiteError("Two examples of the suite have the same name.", hint="Give each its own.")
        self._session = session
        self._examples = examples
        self._agent = agent
        self._model = model if isinstance(agent, Task) else None
        settings, model = session.settings, ScopePolicy(model).model if isinstance(agent, Task) else None
        self._config_digest = _digest(agent, model, settings["allow"] or settings["network"], session.env)
        label = agent if isinstance(agent, str) else agent.name
        self.name = f"eval-{label}-{self._config_digest[:6]}" if name is None else name
        check_name(self.name)
        self._provenance: dict[str, Any] = {
            "versions": provenance.versions(),
            "agent": agent if isinstance(agent, str) else provenance.of_task(agent),
            "model": registry.name_of(model) or None,
            "settings": {
                "network": settings["network"],
                "allow": list(settings["allow"] or ()),
                "processes": settings["processes"],
                "limits": repr(settings["limits"]),
                "env": dict(session.env),
            },
            "data": {},
        }
        self._stored: dict[str, asyncio.Task[Example]] = {}
        self._importing = asyncio.Semaphore(_IMPORTS_AT_ONCE)

    async def run(self, attempts: int, executor: Executor, on_trial: Callable[[Trial, bool], None]) -> Report:
        """`on_trial` is told of each trial, and whether an earlier run had finished it."""
        todo = [(example, attempt) for attempt in range(1, attempts + 1) for example in self._examples]
        trials: dict[tuple[str, int], Trial] = {}
        waiting = iter(todo)
        self._provenance["settings"]["attempts"] = attempts
        self._warn_if_offline()

        async def work() -> None:
            for example, attempt in waiting:
                trials[example.name, attempt], earlier = await self._trial(example, attempt, executor)
                on_trial(trials[example.name, attempt], earlier)

        try:
            await all_of(work() for _ in range(min(executor.jobs, len(todo))))
        finally:
            for task in self._stored.values():
                task.cancel()
            await asyncio.gather(*self._stored.values(), return_exceptions=True)
        in_order = (
            (example.name, attempt) for example in self._examples for attempt in range(1, attempts + 1)
        )
        return Report(self.name, [trials[key] for key in in_order], self._provenance)

    def _warn_if_offline(self) -> None:
        session, expecting = self._session, [each for each in self._examples if each.expects_network]
        if expecting and not (session.settings["network"] or session.settings["allow"]):
            tell = (
                session.observer.warn
                if any(each._downloads for each in expecting)
                else session.observer.notice
            )
            tell(
                f"The network is off, and {len(expecting)} of the {len(self._examples)} tasks expect it, such as "
                f"{expecting[0].name}. If they download anything, give --allow HOST or --network."
            )

    async def _store(self, example: Example) -> Example:
        async with self._importing:
            return await example._stored(self._session)

    async def _trial(self, example: Example, attempt: int, executor: Executor) -> tuple[Trial, bool]:
        trial, branch, earlier = Trial(example.name, attempt), None, False
        try:
            if example.name not in self._stored:
                self._stored[example.name] = asyncio.create_task(self._store(example))
            example = await asyncio.shield(self._stored[example.name])
            branch = await self._branch(example, attempt)
            branch.policy.offline = example.offline
            earlier = SCORED in self._labels(branch)
            if not earlier:
                await executor.run(scope_of(branch), run_trial, example, self._agent)
            trial = dataclasses.replace(trial, **self._labels(branch)[SCORED])
        except BranchBusy as error:
            raise BranchBusy(
                f"The evaluation {self.name} is running already.", hint="Wait, or give another name."
            ) from error
        except Exception as error:
            trial = dataclasses.replace(trial, error=explained(error))
        finally:
            if branch is not None:
                for each in branch.with_forks():
                    await each.close()
        if branch is None:
            return trial, False
        spent = self._labels(branch).get(SPENT, {})
        usage, seconds = msgspec.convert(spent.get("usage", {}), Usage), spent.get("seconds", 0)
        return dataclasses.replace(trial, branch=branch.name, usage=usage, seconds=seconds), earlier

    def _labels(self, branch: LiveBranch) -> dict[str, Any]:
        return branch.store.annotations(branch.head)

    async def _branch(self, example: Example, attempt: int) -> LiveBranch:
        """The trial's branch from an earlier run with the same configuration, or else a new one."""
        session, graph = self._session, self._session.store.graph
        first = await session.first_commit(example.image, project=example.image is None)
        digest = _digest(self._config_digest, example, first)
        self._provenance["data"][example.name] = _digest(example, first)
        stem = f"{self.name}/{for_branch(example.name, 120)}/{attempt}"
        for name in (stem if number == 1 else f"{stem}.{number}" for number in count(1)):
            if (row := session.store.refs.get(name)) is None:
                graph.annotate(
                    first.seq,
                    {
                        CONFIG: digest,
                        PLACE: (self.name, example.name, attempt),
                        "trial.versions": self._provenance["versions"],
                    },
                )
                return session.create(name, first, ScopePolicy(self._model))
            has_same_config = graph.annotations(row.start).get(CONFIG) == digest
            if has_same_config and SPOILT not in graph.annotations(row.head):
                return session.attach(row, ScopePolicy(self._model))
        raise AssertionError("the numbers never end")


async def evaluate(
    suite: Suite,
    agent: Agent | None = None,
    *,
    model: ModelLike | None = None,
    attempts: int = 1,
    executor: Executor | None = None,
    name: str | None = None,
    path: PathLike = ".",
    store: PathLike | None = None,
    network: Network = False,
    env: Mapping[str, str] | None = None,
    limits: Limits | None = None,
    allow: Sequence[str] | None = None,
) -> Report:
    """Score an agent: a task that takes the instruction, "oracle", "nop", or by default the built-in one.

    Called again with the same arguments, it keeps the finished trials and carries the others on.
    """
    check_count("attempts", attempts)
    registry.check(model)
    agent, examples, backend = check_agent(agent), suite.examples(), chosen("auto", network)
    hosts = checked_hosts(allow, network)
    opened = Store(path, store=store, create=True)
    async with Session(
        opened, network=network, allow=hosts, env=env, backend=backend, limits=limits
    ) as session:
        evaluation = Evaluation(session, examples, agent, model, name)
        return await evaluation.run(attempts, executor or Executor(), lambda *_: None)
