"""A program on Pydantic AI, which speaks Messages. It streams."""

import subprocess

from pydantic_ai import Agent

agent = Agent("anthropic:claude-haiku-4-5", instructions="Be brief.")


@agent.tool_plain
def bash(command: str) -> str:
    """Run a command."""
    return subprocess.getoutput(command)


async def follow(context, events):
    async for _ in events:
        pass


print(agent.run_sync("Do it.", event_stream_handler=follow).output)
