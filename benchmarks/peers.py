"""The same operations on a Docker engine and on the `shepherd-ai` package."""

import json
import shutil
from pathlib import Path

from common import GIT, Times, run

_PEER = """
import json, time, shepherd
ws, times = shepherd.open(".", backend="kernel"), []
for n in range({samples}):
    start = time.perf_counter()
    scope = ws.mg.fork(ws.mg.ground, f"fork{{n}}", hints={{"isolated": True}})
    times.append(time.perf_counter() - start)
    ws.mg.discard(scope)
print(json.dumps(times))
"""


def docker(image: str, project: Path, samples: int) -> tuple[Times, Times]:
    """The times of a fork and of a revert, each until the new container has answered a command."""

    def start(source: str) -> str:
        return run("docker", "run", "-d", "--network=none", source, "sleep", "infinity")

    def answer(container: str) -> None:
        run("docker", "exec", container, "bash", "-c", "true")

    forks, reverts = Times(), Times()
    containers, images = [start(image)], []
    try:
        run("docker", "cp", project, f"{containers[0]}:/project")
        images.append(run("docker", "commit", containers[0]))
        containers.append(
            parent := start(images[0])
        )  # So that a fork commits one step's change, as ours does.
        for number in range(samples):
            run("docker", "exec", parent, "bash", "-c", f"echo {number} > /project/step")
            with forks.sample():
                images.append(run("docker", "commit", parent))
                containers.append(start(images[-1]))
                answer(containers[-1])
            with reverts.sample():
                run("docker", "rm", "-f", containers.pop())
                containers.append(start(images[0]))
                answer(containers[-1])
            run("docker", "rm", "-f", containers.pop())
    finally:
        run("docker", "rm", "-f", *containers)
        for made in reversed(images):
            run("docker", "rmi", "--no-prune", made)
    return forks, reverts


def peer_fork(environment: Path, project: Path, scratch: Path, samples: int) -> Times:
    """Its raw overlay fork. No command is run in it, which counts in its favour."""
    copy = Path(shutil.copytree(project, scratch / "peer", ignore=shutil.ignore_patterns(".shepherd")))
    for words in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Start")):
        run(*GIT, *words, cwd=copy)
    run(environment / "bin" / "shepherd", "init", cwd=copy)
    output = run(environment / "bin" / "python", "-c", _PEER.format(samples=samples), cwd=copy)
    return Times(json.loads(output.splitlines()[-1]))
