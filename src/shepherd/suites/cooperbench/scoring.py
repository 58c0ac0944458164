"""The benchmark's own rule for a pair, in the two versions that it has had, carried out with Git in the sandbox."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal

from shepherd.meta.mishaps import why_cut_short
from shepherd.runtime.scope import Scope
from shepherd.suites.example import Score, SuiteError, TestsCutShort

Rule = Literal["0.0.29", "0.0.14"]

_TEST_PATHS = {
    "0.0.14": re.compile(r"/test_|/tests?/|_test\.py|tests\.py"),
    "0.0.29": re.compile(
        r"/(tests?|__tests__|spec|testdata)/"
        r"|/(test_[^/\s]+|[^/\s]+[_.]test\.[^\W_]+|[^/\s]+\.spec\.[^\W_]+|[^/\s]*Tests?\.(java|kt|cs|scala)|tests?\.py)(\s|$)"
    ),
}
_PASSES = (
    r"Tests:\s*(?:\d+\s*failed,\s*)?(\d+)\s*passed",  # Jest
    r"(\d+) passed",  # pytest and Cargo
)
_GO_PASSES = r"--- PASS:|^ok\s+\S"
_GIT = "git -c user.name=Shepherd -c user.email=shepherd@localhost"
_SECONDS = 600


def without_tests(patch: str, rule: Rule) -> str:
    sections = re.split(r"^(?=diff --git )", patch.replace("'\\''", "'"), flags=re.M)
    kept = "".join(each for each in sections if not _TEST_PATHS[rule].search(each.partition("\n")[0]))
    return f"{kept}\n" if kept and not kept.endswith("\n") else kept


@dataclass(frozen=True)
class _TestRun:
    passed: bool
    output: str


class Scorer:
    """Scores the patches of one pair in `scope`, which is a fresh fork of the task's image."""

    def __init__(self, scope: Scope, rule: Rule, tests: tuple[str, str], gold: tuple[str, str]) -> None:
        """`gold` has the reference patch of each feature."""
        self._scope, self._rule, self._tests, self._gold = scope, rule, tests, gold
        self._base = ""

    async def _git(self, script: str) -> bool:
        return (await self._scope.sh(f"set -e\n{script}", user="")).exit_code == 0

    async def score(self, patches: list[str]) -> Score:
        found = await self._scope.sh("test -e /usr/local/bin/runner.sh && git rev-parse HEAD", user="")
        if found.exit_code:
            raise SuiteError(
                "The image lacks /usr/local/bin/runner.sh or its repository.",
                hint="Use the task's own image.",
            )
        self._base = found.stdout.strip()
        patches = [without_tests(each, self._rule) for each in patches]
        files = {"patch": patches, "tests": self._tests, "gold": self._gold}
        for name, texts in files.items():
            for number, text in enumerate(texts, 1):
                await self._scope.write(f"/patches/{name}{number}.patch", text)
        details: dict[str, Any] = {"rule": self._rule}
        tested = "patch1" if len(patches) == 1 else await self._merge(patches, details)
        runs = [await self._test(number, tested) for number in (1, 2)] if tested else []
        # A failure counts only where the reference patch passes the same tests.
        failed = next((number for number, run in enumerate(runs, 1) if not run.passed), None)
        if failed and not (control := await self._test(failed, f"gold{failed}")).passed:
            raise SuiteError(
                "The reference patch fails too, so the environment is broken. The runners install packages: allow "
                f"that with --network. The output ends:\n{control.output[-600:]}"
            )
        passed = [run.passed for run in runs] or [False, False]
        details |= {"feature1": passed[0], "feature2": passed[1]}
        return Score(
            float(all(passed)), output="\n".join(run.output[-2000:] for run in runs), details=details
        )

    async def _merge(self, patches: list[str], details: dict[str, Any]) -> str | None:
        """Merge two patches by the rule. Returns the name of the patch to test, if there is one."""
        applied = []
        for number, patch in enumerate(patches, 1):
            await self._git(f"git checkout -qb agent{number} {self._base}")
            file = f"/patches/patch{number}.patch"
            applied.append(bool(patch) and await self._git(f"git apply {file} || git apply --3way {file}"))
            await self._git(f"git add -A; {_GIT} commit -q --allow-empty -m agent{number}")
        missing = any(patch and not done for patch, done in zip(patches, applied, strict=True))
        newer = self._rule == "0.0.29"
        if newer and patches[0] and patches[0] == patches[1]:
            details["merge"] = "identical"
            return "patch1"
        merge = (
            f"{_GIT} merge -q --no-ff -m merged agent1; git diff {self._base} HEAD > /patches/merged.patch"
        )
        clean = await self._git(merge)
        if missing:
            details["merge"] = "missing_input"
        else:
            details["merge"] = "clean" if clean else "conflicts"
        if not clean:
            await self._git("git merge --abort || true; git reset -q --hard")
        if newer:  # The newer rule falls back on the first agent's patch alone.
            if details["merge"] == "clean":
                return "merged"
            return "patch1" if applied[0] else None
        # The older rule falls back on a union merge, which keeps both sides of each conflict.
        if clean or await self._git(f"echo '* merge=union' >> .gitattributes; {merge}"):
            return "merged"
        return None

    async def _test(self, feature: int, patch: str) -> _TestRun:
        clean = "-qfd" if self._rule == "0.0.29" else "-qfdx"
        reset = f"git checkout -qf {self._base}; git reset -q --hard {self._base}; git clean {clean}"
        command = f"{reset}; bash /usr/local/bin/runner.sh tests{feature}.patch {patch}.patch"
        done = await self._scope.sh(command, timeout=_SECONDS, user="")
        output = done.stdout + done.stderr
        counts = (int(match[1]) for pattern in _PASSES if (match := re.search(pattern, output)))
        any_passed = bool(next(counts, None) or re.search(_GO_PASSES, output, re.M))
        passed = any_passed and done.exit_code == 0
        if not passed and (cause := why_cut_short(done)):
            raise TestsCutShort(f"The tests were cut short: {cause}.", hint="Run this again.")
        return _TestRun(passed, output)
