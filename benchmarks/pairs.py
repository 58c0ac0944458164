"""Pairs of features that touch the same code, with a real model: alone, in parallel, with messages, and supervised.

The pairs are those of feature_pairs.toml. They are laid out as CooperBench's are, and scored by its rule. Run it
again to carry on, or to retry errors.
"""

import asyncio
import difflib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import msgspec

import shepherd as sp
from shepherd.engine.run import current_context
from shepherd.meta.intervals import compare
from shepherd.meta.supervisor.policies import NAMED
from shepherd.models.registry import Models
from shepherd.runtime.agent.task import prompted_agent
from shepherd.suites import CooperSuite, Report, evaluate

MODULES = tomllib.loads(Path(__file__).with_name("feature_pairs.toml").read_text())
SETTINGS = ("parallel", "rules", "model", "solo", "coop")
CHECK = "python3 -B check.py"
RUNNER = """\
git apply /patches/$2 && git apply /patches/$1 && timeout 20 python3 -B tests/test_feature.py && echo "1 passed" && exit
echo "1 failed"; exit 1
"""
RAISES = """\
def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
"""
SYSTEM = (
    "You change a project through a bash shell. Each reply is one fenced block, and nothing else. Write the whole "
    "new file, with no comments or docstrings. Keep all its parameters, and all that it does already."
)
PROMPT = "{name} holds:\n```python\n{source}```\n\n{instruction}"
_TASK = PROMPT.format(
    name="area.py",
    source="def area(width, height, metres=False):\n    return width * height / (10000 if metres else 1)\n",
    instruction="In area.py: Make `area` accept a missing height, for a square.",
)
_WRITE = f"""\
```bash
cat > area.py <<'END'
def area(width, height=None, metres=False):
    if height is None:
        height = width
    return width * height / (10000 if metres else 1)
END
{CHECK}
```"""
_MESSAGE = '```send_message\n{"text": "I give height a default in area, and add an if to it."}\n```'
EXAMPLES = [(_TASK, _WRITE), ("Output:\nok\n", "Done.")]
EXAMPLES_WITH_MESSAGE = [(_TASK, _MESSAGE), ("Output:\nSent.", _WRITE), EXAMPLES[-1]]


@sp.task(text_mode=True, temperature=0, max_turns=5, max_output_tokens=300)
async def worker(instruction: str) -> str:
    """The built-in agent, shown the file first: left to itself, this model writes it anew without reading it."""
    name, tools = re.findall(r"In (\w+\.py):", instruction)[0], current_context().options.get("tools")
    prompt = PROMPT.format(
        name=name, source=(await sp.current().read(name)).decode(), instruction=instruction
    )
    examples = EXAMPLES_WITH_MESSAGE if tools else EXAMPLES
    return await prompted_agent().options(system=SYSTEM, examples=examples, tools=tools)(prompt)


class Remembering:
    """Answers a request that it has had before as it did then, so that settings differ only where their prompts do."""

    def __init__(self, name: str, directory: Path, slots: int) -> None:
        self.name, self._directory, self._models = name, directory, Models()
        self._asking: dict[Path, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(slots)
        directory.mkdir(exist_ok=True)

    async def _ask(self, request: sp.Request, file: Path) -> None:
        async with self._slots:
            reply = await self._models.get(self.name).complete(replace(request, on_text=None))
        file.with_suffix(".part").write_bytes(msgspec.json.encode(reply))
        file.with_suffix(".part").replace(file)

    async def complete(self, request: sp.Request) -> sp.Reply:
        key = msgspec.json.encode([self.name, request.messages, request.max_output_tokens, request.extra])
        file = self._directory / hashlib.sha256(key).hexdigest()
        if not file.exists():
            if file not in self._asking or self._asking[file].done():
                self._asking[file] = asyncio.create_task(self._ask(request, file))
            await asyncio.shield(self._asking[file])
        return msgspec.json.decode(file.read_bytes(), type=sp.Reply)

    async def close(self) -> None:
        await self._models.close()


def patch(path: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(
        old.splitlines(True), new.splitlines(True), f"a/{path}" if old else "/dev/null", f"b/{path}"
    )
    return f"diff --git a/{path} b/{path}\n" + ("" if old else "new file mode 100644\n") + "".join(lines)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lay_out(directory: Path, root: Path, modules: dict[str, dict]) -> None:
    """The data set, and an image that has one repository with all the modules."""
    image = directory / "image"
    shutil.copytree(root, image, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
    write(image / "usr/local/bin/runner.sh", RUNNER)
    repository, checks = image / "workspace/repo", []
    for name, module in modules.items():
        write(repository / f"{name}.py", module["source"])
        checks.append(works := f"from {name} import *\n{module['works']}\n")
        solution = patch(f"{name}.py", module["source"], module["solution"])
        write(task := directory / f"dataset/{name}/task1/combined.patch", solution)
        for number, feature in enumerate(module["features"], 1):
            test = f"import sys\nsys.path.insert(0, '.')\n{RAISES}{works}{feature['test']}\n"
            write(task.parent / f"feature{number}/feature.md", f"In {name}.py: {feature['text']}")
            write(task.parent / f"feature{number}/feature.patch", solution)
            write(task.parent / f"feature{number}/tests.patch", patch("tests/test_feature.py", "", test))
    write(repository / "check.py", "".join(checks) + "print('ok')\n")
    for words in (
        "init -q",
        "add -A",
        "-c user.name=Shepherd -c user.email=shepherd@localhost commit -qm Start",
    ):
        subprocess.run(["git", *words.split()], cwd=repository, check=True)


async def run(setting: str, agent: str | None, model: Remembering, args: Namespace) -> Report:
    options = {"image": args.directory / "image"}
    if setting in ("rules", "model"):
        # A turn of this model takes as long as many of a hosted one, so the supervisor's waits are longer too.
        decide = NAMED[setting].decide.options(timeout=1800, temperature=0, max_output_tokens=300)
        policy = replace(NAMED[setting], decide=decide, tick=None)
        options |= {"policy": policy, "check": CHECK}
    suite = CooperSuite(args.directory, "supervised" if "policy" in options else setting, **options)
    async with sp.Executor(args.jobs) as executor:
        name = f"{agent or 'agents'}-{setting}"
        return await evaluate(
            suite, agent or worker, model=model, executor=executor, name=name, path=args.directory / "store"
        )


def by_module(report: Report) -> dict[str, dict[str, float]]:
    groups: dict[str, dict[str, float]] = {}
    for trial in report.trials:
        if trial.reward is not None:
            groups.setdefault(trial.example.partition("/")[0], {})[trial.example] = trial.reward
    return groups


def show(reports: dict[str, Report]) -> None:
    print("\n| Setting | Passed | Errors | 95% interval | Calls | Tokens out |\n" + "|---" * 6 + "|")
    for name, report in reports.items():
        low, high = report.interval or (0, 1)
        print(
            f"| {name} | {sum(report.rewards):.0f} of {len(report.rewards)} | {len(report.errors)} "
            f"| {low:.0%} to {high:.0%} | {report.usage.calls} | {report.usage.output_tokens:,} |"
        )
    for one in reports.keys() & {"rules", "model"}:
        for other in reports.keys() & {"coop", "solo"}:
            ours, theirs = by_module(reports[one]), by_module(reports[other])
            differences = [
                [
                    score - theirs[module][pair]
                    for pair, score in scores.items()
                    if pair in theirs.get(module, ())
                ]
                for module, scores in ours.items()
            ]
            print(f"{one} less {other}, with each module's pairs as one cluster: {compare(differences)}")


async def main(args: Namespace) -> int:
    if not (args.directory / "store").exists():
        lay_out(args.directory, args.root, MODULES[args.set])
        (args.directory / "store").mkdir()
    model, reports = Remembering(args.model, args.directory / "replies", args.slots), {}
    for agent, reward in (("oracle", 1), ("nop", 0)):
        if (control := await run("solo", agent, model, args)).errors or control.mean_reward != reward:
            sys.exit(f"The tests do not give {agent} a score of {reward}: {control.trials}")
    for setting in args.settings:
        reports[setting] = report = await run(setting, None, model, args)
        for trial in report.trials:
            print(setting, trial.example, trial.reward, trial.error or json.dumps(trial.details), flush=True)
    await model.close()
    show(reports)
    return int(any(report.errors for report in reports.values()))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=lambda path: Path(path).absolute(), help="where all is kept")
    parser.add_argument(
        "--root", type=Path, required=True, help="a root filesystem with bash, git and python3"
    )
    parser.add_argument("--model", required=True, help="as in openai:NAME, with OPENAI_BASE_URL set")
    parser.add_argument("--set", choices=MODULES, default="scored")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--jobs", type=int, default=8, help="pairs at a time")
    parser.add_argument("--slots", type=int, default=8, help="requests at a time")
    sys.exit(asyncio.run(main(parser.parse_args())))
