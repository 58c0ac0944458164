"""Scripted workers and supervisors."""

import asyncio
import json

from helpers import call

import shepherd as sp


@sp.task
async def implement(job: str) -> str:
    """Do the job."""


def crew(*names):
    return {name: implement.bind(name) for name in names}


def scripted_workers(in_turn=False, **jobs):
    """Each job maps a text to the commands that a worker runs once a note holds that text; "" is for the start.

    With `in_turn`, a worker begins only when those before it have come to an end once.
    """
    ended = {name: asyncio.Event() for name in jobs}

    async def script(request):
        plans = jobs[name := request.messages[1].content.split("<job>\n")[1].split("\n")[0]]
        for earlier in list(jobs)[: list(jobs).index(name) * in_turn]:
            await ended[earlier].wait()
        commands, done = plans[""], 0
        for message in request.messages[2:]:
            done += message.role == "assistant"
            for text, plan in plans.items():
                if text and message.role == "user" and text in message.content:
                    commands, done = plan, 0
        if done >= len(commands) or isinstance(commands[done], Exception):
            ended[name].set()
        if done >= len(commands):
            return "Done."
        if isinstance(commands[done], Exception):
            raise commands[done]
        return call("bash", command=commands[done])

    return sp.ScriptedModel(script, name="workers")


def scripted_supervisor(decide, seen=None):
    """`decide` gets the state that a model would read, and gives a list of advice."""

    def script(request):
        state = json.JSONDecoder().raw_decode(request.messages[1].content)[0]
        if seen is not None:
            seen.append((state, request))
        usage = sp.Usage(100, 10, calls=1, cost=0.25)
        answer = decide(state)
        return sp.Reply(
            sp.Message("assistant", answer if isinstance(answer, str) else json.dumps(answer)), usage
        )

    return sp.ScriptedModel(script, name="supervisor")
