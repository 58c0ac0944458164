"""Small agents to wrap. They are in the project of the tests in wrap/."""

import json
import sys

import shepherd as sp

HI = [{"role": "user", "content": "Hi."}]


def plain(*flags):
    return sp.wrap([sys.executable, "-S", "programs/plain.py", *flags])


def post(path, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return "POST", path, {name.replace("_", "-"): value for name, value in headers.items()}, data.hex()


def get(path, **headers):
    return "GET", *post(path, b"", **headers)[1:]


async def send(scope, *requests, **options):
    """Wraps an agent that makes just these requests. Gives the status and text of each answer."""
    agent = sp.wrap([sys.executable, "-S", "programs/send.py"]).options(**options)
    return [tuple(each) for each in json.loads(await scope.run(agent, json.dumps(requests)))]
