"""Reading the data set: `REPO_task/taskID/featureN`, and its lists of pairs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from shepherd.errors import InvalidValue, ShepherdError
from shepherd.meta.supervisor.policies import Policy, chosen_policy
from shepherd.models.registry import ModelLike
from shepherd.runtime.scope import Scope
from shepherd.runtime.task import Task
from shepherd.sandbox.images.source import Image
from shepherd.suites.cooperbench.scoring import Rule, Scorer
from shepherd.suites.cooperbench.settings import Setting, Submission, do_pair, patch_of, submit
from shepherd.suites.example import Example, Score, Spoilt, SuiteError, Unusable, read_text
from shepherd.trace import history
from shepherd.trace.events import Aborted, ModelIntent
from shepherd.trace.layout import PathLike

Pair = tuple[str, int, int, int]
"""The repository, the task and two features."""


class _Listed(Struct):
    repo: str
    task_id: int
    pairs: list[tuple[int, int]]


class _Subset(Struct):
    tasks: list[_Listed]


class _GoldMerge(Struct):
    repo: str
    task_id: int
    f1: int
    f2: int
    has_conflict: bool


class _GoldReport(Struct):
    all_results: list[_GoldMerge]


@dataclass(frozen=True, kw_only=True)
class FeaturePair(Example):
    features: tuple[str, str]
    tests: tuple[str, str]
    gold: tuple[str, str]
    combined: str | None
    """The reference patch for all of the task's features, where that is what the oracle submits."""
    setting: Setting
    rule: Rule
    policy: Policy
    command: str | None

    def task(self, agent: Task) -> Task:
        return do_pair.bind(agent, list(self.features), self.setting, self.policy, self.command)

    @property
    def expects_network(self) -> bool:
        return True

    def _excuses(self, score: Score) -> bool:
        """Each gold patch was written without the other, so a conflict between the two is a result."""
        return score.details.get("merge") == "conflicts"

    async def solve(self, scope: Scope) -> None:
        await scope.run(submit, list(self.gold) if self.combined is None else [self.combined])

    async def check(self, scratch: Scope) -> Score:
        """At a step before anything is submitted, the files as they are count as one patch for both features."""
        log = scratch.log()
        ends = [
            end
            for start, end in history.tasks(log)
            if getattr(start.event, "name", "") in ("do_pair", "submit")
        ]
        done = ends[-1].result if ends and ends[-1] else None
        submission = Submission(**done) if done else Submission([patch_of(log[-1], log[0])])
        if submission.outage:
            raise Spoilt(f"A worker was cut off ({submission.outage})")
        calls = {commit.event.at for commit in log if isinstance(commit.event, ModelIntent)}
        for event in (commit.event for commit in log):  # The workers' calls are on branches of their own.
            if isinstance(event, Aborted) and event.error and event.at in calls:
                raise Spoilt(f"The supervisor's model did not answer ({event.error}).")
        await scratch.revert(log[0])
        score = await Scorer(scratch, self.rule, self.tests, self.gold).score(submission.patches)
        return replace(
            score, details={**score.details, "actions": submission.actions, "problems": submission.problems}
        )


class CooperSuite:
    """`pairs` is "all", "conflicting", or a file of `subsets/`. The other arguments are the flags of `eval`."""

    def __init__(
        self,
        directory: PathLike,
        setting: Setting = "supervised",
        *,
        pairs: str = "all",
        rule: Rule = "0.0.29",
        supervisor: ModelLike | None = None,
        policy: Policy | Task | str | None = None,
        check: str | None = None,
        image: PathLike | None = None,
        map: Mapping[str, PathLike] | None = None,
        build: bool = False,
    ) -> None:
        for value, kind in ((setting, Setting), (rule, Rule)):
            if value not in get_args(kind):
                raise InvalidValue(
                    f"CooperBench has no {value!r}.", hint=f"Use one of: {', '.join(get_args(kind))}."
                )
        top = Path(os.path.abspath(os.fsdecode(directory)))
        self.directory = top / "dataset" if (top / "dataset").is_dir() else top
        self._pairs, self._image, self._map, self._build = pairs, image, map or {}, build
        supervised = setting == "supervised"
        policy = chosen_policy(policy, supervisor) if supervised else chosen_policy(None, None)
        self._pair_fields: dict[str, Any] = {
            "setting": setting,
            "rule": rule,
            "policy": policy,
            "command": check if supervised else None,
        }

    def examples(self) -> list[Example]:
        if not any(self.directory.glob("*/task*/feature*")):
            raise SuiteError(
                f"{self.directory} has no REPO/taskID/featureN.",
                hint="Give CooperBench's dataset directory.",
            )
        return [self._example(pair) for pair in dict.fromkeys(self._listed())]

    def _json(self, name: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode(read_text(self.directory / name), type=kind)
        except msgspec.DecodeError as error:
            raise SuiteError(f"{self.directory / name} is malformed: {error}.", hint="Mend it.") from None

    def _listed(self) -> Iterator[Pair]:
        if self._pairs == "conflicting":
            merges = self._json("gold_conflict_report.json", _GoldReport).all_results
            yield from sorted(
                (each.repo, each.task_id, each.f1, each.f2) for each in merges if each.has_conflict
            )
        elif self._pairs != "all":
            for task in self._json(f"subsets/{self._pairs}.json", _Subset).tasks:
                yield from ((task.repo, task.task_id, *pair) for pair in task.pairs)
        else:
            for repo in sorted(each for each in self.directory.iterdir() if each.is_dir()):
                for task in _numbers(repo, "task"):
                    features = _numbers(repo / f"task{task}", "feature")
                    yield from ((repo.name, task, *pair) for pair in combinations(features, 2))

    def _example(self, pair: Pair) -> Example:
        repo, task, *numbers = pair
        name, directory = f"{repo}/{task}/{numbers[0]}+{numbers[1]}", self.directory / repo / f"task{task}"
        published = f"docker.io/akhatua/cooperbench-{repo.removesuffix('_task').replace('_', '-')}:task{task}"
        source = self._image or (directory / "Dockerfile" if self._build else published)

        def both(file: str) -> tuple[str, str]:
            one, two = (read_text(directory / f"feature{number}" / file) for number in numbers)
            return one, two

        try:
            features = both("feature.md")
            return FeaturePair(
                name=name,
                instruction="\n\n".join(features),
                image=Image(source, workdir="/workspace/repo", map=self._map),
                features=features,
                tests=both("tests.patch"),
                gold=both("feature.patch"),
                combined=read_text(directory / "combined.patch")
                if self._pair_fields["setting"] == "solo"
                else None,
                **self._pair_fields,
            )
        except ShepherdError as error:
            return Unusable(name=name, problem=str(error))


def _numbers(directory: Path, stem: str) -> list[int]:
    names = (re.fullmatch(stem + r"([0-9]+)", each.name) for each in directory.iterdir() if each.is_dir())
    return sorted(int(name[1]) for name in names if name)
