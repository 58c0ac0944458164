"""Runs an example in a scratch project with a scripted model, so that `python examples/NAME.py` needs no key."""

import asyncio
import tempfile
from pathlib import Path

import shepherd as sp


def bash(command):
    return sp.ScriptedModel.call("bash", command=command)


def demonstrate(task, script, files=None):
    async def main(project):
        for name, text in (files or {}).items():
            (project / name).write_text(text)
        store = project / ".shepherd"  # It goes when the scratch project does.
        async with sp.open(project, model=sp.ScriptedModel(script), store=store) as root:
            print("Result, with a scripted model:", await root.run(task))
            print(await root.diff())

    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
