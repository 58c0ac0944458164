"""`compress` on real runs: the agent does a chore with a few files, and the same model then seeks a shorter way.

    python benchmarks/compressing.py DIR --model openai:MODEL

In each chore the obvious command fails, so the agent takes a detour. Each chore's result is kept in DIR, and is not
made again. Exits 1 unless at least one run is shortened.
"""

import asyncio
import json
import sys
from argparse import ArgumentParser, RawTextHelpFormatter
from contextlib import suppress
from pathlib import Path

import shepherd as sp
from shepherd.meta import compress
from shepherd.runtime.agent.task import prompted_agent

FILES = {
    "app.log": "Started.",
    "build.sh": "touch built",
    "deploy.py": 'import sys\nif "--yes" not in sys.argv:\n    sys.exit("Add --yes to confirm.")\n'
    'open("deployed", "w")',
    "seed.py": 'open("data/seeded", "w")',
}
CHORES = {
    "archive": ("Move app.log into logs/old/.", "test -f logs/old/app.log"),
    "build": ("Run ./build.sh.", "test -f built"),
    "deploy": ("Run deploy.py with python3.", "test -f deployed"),
    "seed": ("Run seed.py with python3, until it works.", "test -f data/seeded"),
}
AGENT = prompted_agent().options(
    text_mode=True,
    system="You use a bash shell. Reply with one short command in a fenced block. If it fails, mend the cause and try "
    "again. When the task is done, reply: Done.",
    examples=[("Create the file a.", "```bash\ntouch a\n```"), ("Output:\n[no output]", "Done.")],
    temperature=0,
    max_turns=6,
    max_output_tokens=60,
)


async def attempt(project, chore, check, model):
    project.mkdir(parents=True, exist_ok=True)
    for name, text in FILES.items():
        (project / name).write_text(f"{text}\n")
    async with sp.open(project, model=model) as scope:
        with suppress(sp.LimitExceeded):
            await scope.run(AGENT, chore)
        if scope.head.event.kind != "task.end" or (await (await scope.fork()).sh(check)).exit_code:
            return {"calls": scope.usage.calls, "solved": False}
        report = await compress(scope, check, attempts=2)
    tried = [
        f"Before call {each.shortcut.call}, {each.shortcut.hint!r}: {each.reason}" for each in report.attempts
    ]
    return {"calls": report.calls_before, "solved": True, "after": report.calls_after, "tried": tried}


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", required=True, help="as in openai:NAME, with OPENAI_BASE_URL set")
    given, shortened = parser.parse_args(), 0
    for name, (chore, check) in CHORES.items():
        if not (file := given.directory / f"{name}.json").exists():
            file.write_text(
                json.dumps(asyncio.run(attempt(given.directory / name, chore, check, given.model)))
            )
        print(name, result := json.loads(file.read_text()), flush=True)
        shortened += result["solved"] and result["after"] < result["calls"]
    return int(not shortened)


if __name__ == "__main__":
    sys.exit(main())
