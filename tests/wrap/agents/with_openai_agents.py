"""A program on the OpenAI Agents SDK, which speaks Responses. It streams."""

import asyncio
import subprocess

from agents import Agent, Runner, function_tool


@function_tool
def bash(command: str) -> str:
    """Run a command."""
    return subprocess.getoutput(command)


async def main():
    result = Runner.run_streamed(
        Agent(name="coder", instructions="Be brief.", tools=[bash], model="test"), "Do it."
    )
    async for _ in result.stream_events():
        pass
    print(result.final_output)


asyncio.run(main())
