"""Small repairs with a real model: `shepherd run` beside mini-swe-agent, under the same limits.

Both agents' commands, and the tests, run in Shepherd's sandbox. Each result is appended to a file as soon as it is
known, and a task that has one is not run again.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
import tomllib
from argparse import ArgumentParser, Namespace
from pathlib import Path

import shepherd as sp

TASKS = tomllib.loads(Path(__file__).with_name("repair_tasks.toml").read_text())
PROMPT = (
    "`python3 test_{name}.py` fails. Fix the bug in {name}.py, so that it passes. Do not change the tests."
)
AGENTS = ("shepherd", "mini-swe-agent", "mini-swe-agent-text")
"""The last is mini-swe-agent's configuration for models that write their commands as text."""
OWN_ENDS = (
    "as text that cannot be read",
    "has used up its",
    "were cut off",
    "no longer fits the context",
    "mini-swe-agent ended with",
)
"""The errors that are the agent's own doing. Any other is a failure of the set-up, and gives no score."""


def command(agent: str, prompt: str, args: Namespace) -> list[str]:
    what = [prompt]
    if agent != "shepherd":
        from shepherd.bridges import mini

        config = "mini_textbased.yaml" if agent.endswith("-text") else "mini.yaml"
        what = [f"{mini.__file__}:mini_swe_agent", "--arg", f"task={prompt}", "--arg", f"config={config}"]
    limits = ["--max-turns", str(args.max_turns), "--max-output-tokens", str(args.max_output_tokens)]
    shared = ["--model", args.model, "--temperature", "0", *limits, "--name", "work", "--quiet"]
    return [sys.executable, "-m", "shepherd", "run", *what, *shared]


async def passes(project: Path, name: str, task: dict, source: str | None = None) -> bool:
    """Whether the original tests pass on the branch, or with this source in place of the module."""
    async with sp.open(project, branch="work") as work:
        scope = await work.fork()
        if source is not None:
            await scope.write(f"{name}.py", source)
        await scope.write(f"test_{name}.py", task["tests"] + "print('all passed')\n")
        done = await scope.sh(f"rm -rf __pycache__; python3 test_{name}.py", timeout=60, user="")
        await scope.discard()
    return done.exit_code == 0 and done.stdout.endswith("all passed\n")


def attempt(agent: str, name: str, task: dict, args: Namespace) -> dict:
    project = Path(tempfile.mkdtemp(prefix=f"{agent}-{name}-", dir=args.directory))
    (project / f"{name}.py").write_text(task["source"])
    (project / f"test_{name}.py").write_text(task["tests"])
    fixed = task["source"].replace(*task["fix"])
    if asyncio.run(passes(project, name, task)) or not asyncio.run(passes(project, name, task, fixed)):
        return {"error": "The tests do not fail before the known fix and pass after it."}
    start = time.perf_counter()
    words = command(agent, PROMPT.format(name=name), args)
    done = subprocess.run(words, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode and not any(end in done.stderr for end in OWN_ENDS):
        return {"error": done.stderr.strip()}
    with sp.Store(project) as store:
        usage = store.usage("work")
    return {
        "solved": asyncio.run(passes(project, name, task)),
        "ended": done.stderr.partition("\n")[0] if done.returncode else "finished",
        "calls": usage.calls,
        "input_tokens": usage.input_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
        "seconds": round(seconds, 1),
        "project": str(project),
    }


def report(results: dict[tuple[str, str], dict], agents: list[str], names: list[str]) -> None:
    print(
        "\n| Agent | Solved | Errors | Calls | Tokens in (cached) | Tokens out | Time |\n" + "|---" * 7 + "|"
    )
    for agent in agents:
        scored = [results[agent, name] for name in names if "error" not in results[agent, name]]
        keys = ("solved", "calls", "input_tokens", "cached_tokens", "output_tokens", "seconds")
        solved, calls, read, cached, written, seconds = (sum(row[key] for row in scored) for key in keys)
        print(
            f"| {agent} | {solved} of {len(scored)} | {len(names) - len(scored)} | {calls} "
            f"| {read:,} ({cached:,}) | {written:,} | {seconds:,.0f} s |"
        )


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the projects and results.jsonl are kept")
    parser.add_argument("--model", required=True, help="as in openai:NAME, with OPENAI_BASE_URL set")
    parser.add_argument("--set", choices=TASKS, default="scored")
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help="default: all of the set")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--max-turns", type=int, default=8)
    parser.add_argument("--max-output-tokens", type=int, default=512)
    args = parser.parse_args()
    names = args.tasks or list(TASKS[args.set])
    if unknown := set(names) - TASKS[args.set].keys():
        parser.error(f"the set {args.set} has no task {', '.join(sorted(unknown))}")
    args.directory = args.directory.absolute()
    args.directory.mkdir(parents=True, exist_ok=True)
    settings = {key: getattr(args, key) for key in ("model", "max_turns", "max_output_tokens")}
    with open(args.directory / "results.jsonl", "a+") as file:
        file.seek(0)
        earlier = [row for row in map(json.loads, file) if row["settings"] == settings and "error" not in row]
        results = {(row["agent"], row["task"]): row for row in earlier}
        for agent in args.agents:
            for name in names:
                if (agent, name) not in results:
                    row = attempt(agent, name, TASKS[args.set][name], args)
                    results[agent, name] = {"agent": agent, "task": name, **row, "settings": settings}
                    print(json.dumps(results[agent, name]), file=file, flush=True)
                    print(agent, name, json.dumps(row), flush=True)
    report(results, args.agents, names)
    return int(any("error" in row for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
