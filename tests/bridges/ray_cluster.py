"""Run by test_ray inside its namespaces: starts two nodes, evaluates on them, kills one, and prints what happened."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from helpers import SHEPHERD, json_value, until, wait_until

import shepherd as sp

ADDRESS = "127.0.0.1:6400"


def start_node(name, marks, *words):
    env = {**os.environ, "NODE": name, "SHEPHERD_WORKER_STORES": str(marks / name), "PYTHONUNBUFFERED": "1"}
    small = ["--num-cpus=1", "--object-store-memory=80000000", "--node-ip-address=127.0.0.1"]
    command = [Path(sys.executable).with_name("ray"), "start", "--block", *small, *words]
    with open(log := marks / f"{name}.log", "w") as file:
        node = subprocess.Popen(command, env=env, cwd="/", stdout=file, stderr=file)
    wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 120)
    assert node.poll() is None, log.read_text()
    return node


def kill_with_descendants(pid):
    family = [pid]
    for each in family:
        for children in Path(f"/proc/{each}/task").glob("*/children"):
            family += map(int, children.read_text().split())
    for each in family:
        with suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)


async def transfers(image):
    """The bytes sent after each of two jobs, and a file as a third job, which fails, left it."""
    from shepherd.bridges.ray import RayExecutor

    async def step(scope, text):
        await scope.sh(f"echo {text} > /step")
        if text == "fail":
            await (await scope.fork()).sh("echo forked > /step")
            raise KeyError(text)
        return scope.head

    sent = []
    async with RayExecutor(ADDRESS) as executor, sp.open(".", image=image) as root:
        for text in ("one", "two"):
            head = await executor.run(root, step, text)
            assert head.seq == root.head.seq and await root.read("/step") == f"{text}\n".encode()
            sent.append(executor.bytes_sent)
        try:
            await executor.run(root, step, "fail")
        except KeyError:
            return [*sent, (await root.sh("cat /step")).stdout]


async def meta_agents():
    """The rewards of a tree, and the test scores and reuse of a search, whose runs were all on the cluster."""
    from meta.test_optimize import FLOW, REPAIRED, SPLITS, Worker, proposing
    from meta.test_treerl import TALLY, Policy, agent, coin

    from shepherd.bridges.ray import RayExecutor
    from shepherd.meta import optimize
    from shepherd.meta.treerl import Sampler

    async with RayExecutor(ADDRESS) as executor, sp.open(".", model=Policy(coin)) as root:
        trees = [
            await Sampler(root, agent, roots=2, branches=2, executor=each).sample(TALLY)
            for each in (sp.Executor(), executor)
        ]
        scope, task = await root.fork(model=Worker()), sp.load_task(FLOW, "add")
        report = await optimize(scope, task, **SPLITS, proposer=proposing(REPAIRED), executor=executor)
    local, remote = ([(each.tokens, each.advantages) for each in batch.sequences()] for batch in trees)
    return [len(remote), local == remote, report.baseline_test.mean, report.test.mean, report.reuse()]


class Odd(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


async def mishaps(marks):
    """What becomes of jobs on one node: beside a killer, with the head's settings, with an odd error, and stopped."""
    import ray

    from shepherd.bridges.ray import RayExecutor
    from shepherd.bridges.ray import executor as module

    async def sound(scope, name):
        with open(marks / name, "a") as starts:
            starts.write("x")
        if (marks / name).read_text() == "x":
            await asyncio.sleep(600)  # Its first start lasts until the killer ends their worker.
        return os.environ.get("OPENAI_BASE_URL"), os.environ.get("OPENAI_API_KEY")

    async def killer(scope):
        while not (marks / "sound").exists():
            await asyncio.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    async def odd(scope):
        raise Odd("this", "that")

    async def endless(scope):
        await scope.write("kept", "yes")
        (marks / "begun").touch()
        await asyncio.sleep(600)

    module._TRIES = 1
    os.environ.update(OPENAI_BASE_URL="http://127.0.0.1:9/v1", OPENAI_API_KEY="the head's")
    async with RayExecutor(ADDRESS, jobs=2) as executor, sp.open(".") as root:
        # Ray lists a killed node for some seconds more, and the killer must not be sent there.
        await until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
        jobs = [executor.run(await root.fork(), *work) for work in ((sound, "sound"), (killer,), (odd,))]
        settings, *errors = await asyncio.gather(*jobs, return_exceptions=True)
        running = asyncio.create_task(executor.run(root, endless))
        await until((marks / "begun").exists)
        running.cancel()
        await asyncio.wait([running])
        stopped = [running.cancelled(), (await root.read("kept")).decode()]
    return [settings, (marks / "sound").read_text(), [f"{type(e).__name__}: {e}" for e in errors], stopped]


async def beside_a_faulty_node():
    from shepherd.bridges.ray import RayExecutor

    async def where(scope):
        return os.environ["NODE"]

    with warnings.catch_warnings(record=True) as caught:
        async with RayExecutor(ADDRESS) as executor, sp.open(".") as root:
            nodes = await asyncio.gather(*[executor.run(await root.fork(), where) for _ in range(6)])
    return nodes, [str(each.message) for each in caught if each.category is UserWarning]


def start_cluster(project, scratch):
    """Gives the directory of the nodes' files, and the second node."""
    os.chdir(project)
    marks = Path(project).parent
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex())
    os.environ.update(MARKS=str(marks), RAY_TMPDIR=scratch, HOME=scratch)
    start_node("first", marks, "--head", "--port=6400", "--include-dashboard=false", "--disable-usage-stats")
    return marks, start_node("second", marks, f"--address={ADDRESS}")


def training(project, scratch):
    """Trains at a stand-in for a Tinker server. Prints the last step's figures, and the nodes that have a store."""
    from tinker_server import TinkerServer
    from tiny import make_model

    os.environ["TINKER_TELEMETRY"] = "0"
    marks, _ = start_cluster(project, scratch)
    with TinkerServer(lambda steps, request: [12, 1]) as server:
        flags = (
            f"--model tinker:{make_model(marks / 'model')} --ray {ADDRESS} --steps 2 --roots 2 --branches 1"
        )
        command = [
            *SHEPHERD,
            "train",
            "terminal:4",
            *flags.split(),
            "--test-count",
            "1",
            "-o",
            "run",
            "--json",
        ]
        lines = subprocess.check_output(
            command, env={**os.environ, "TINKER_BASE_URL": server.url}
        ).splitlines()
    nodes = sorted(each.parents[2].name for each in marks.glob("*/0/.shepherd/store.db"))
    print(json.dumps([json.loads(lines[-1]), nodes]))


def main(project, image, scratch):
    def evaluate(name, *words):
        common = ["--agent", "agent.py:agent", "--image", image, "-k2", "--json", "--name", name]
        return subprocess.Popen(
            [*SHEPHERD, "eval", "harbor", "tasks", *common, *words], stdout=subprocess.PIPE
        )

    marks, second = start_cluster(project, scratch)
    found = {
        "local": json.load(evaluate("local").stdout),
        "ray": json.load(evaluate("ray", "--ray", ADDRESS).stdout),
    }
    meta = asyncio.run(meta_agents())
    (marks / "second").rename(marks / "away")
    (marks / "second").touch()  # Its worker cannot make a store there.
    found["faulty"] = asyncio.run(beside_a_faulty_node())
    (marks / "second").unlink()
    (marks / "away").rename(marks / "second")
    (marks / "hang").touch()
    running = evaluate("killed", "--ray", ADDRESS)
    wait_until((marks / "hung").exists, 120)
    kill_with_descendants(second.pid)
    found["killed"] = json.load(running.stdout)
    found["transfers"] = asyncio.run(transfers(image))
    found["left"] = json_value(project, "ls")[-1]["name"]
    found["mishaps"] = asyncio.run(mishaps(marks))
    print(json.dumps({**found, "meta": meta}))


if __name__ == "__main__":
    main(*sys.argv[1:])
