"""Harbor's own `run`, in a network namespace that has only loopback."""

import json
from importlib.util import find_spec

import pytest
from helpers import cli, in_namespaces, json_value, write
from roots import make_task

import shepherd as sp

pytestmark = pytest.mark.skipif(not find_spec("harbor"), reason="needs the harbor extra")

AGENT = """
    from harbor.agents.nop import NopAgent

    class Busy(NopAgent):
        async def run(self, instruction, environment, context):
            started = await environment.exec("sleep 600 > /dev/null 2>&1 & echo $!", env={"MY_KEY": "sk-precious"})
            await environment.upload_dir("src", "/new/place")
            await environment.exec("ln -s /etc/passwd /logs/agent/; cat app.py > /logs/agent/copy", cwd="/new/place")
            check = f'kill -0 {started.stdout.strip()} && test "${{#MY_KEY}} $PLAIN" = "11 a b" && echo 42 > answer'
            await environment.exec(check, env={"MY_KEY": "sk-precious", "PLAIN": "a b"})
    """
SCRIPT = """
    import os, subprocess, sys
    os.chdir(sys.argv[1])
    env = {**os.environ, "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "PYTHONPATH": "."}
    env["HOME"] = os.path.dirname(sys.argv[1])
    harbor = os.path.join(os.path.dirname(sys.executable), "harbor")
    plugin = ["-e", "shepherd.bridges.harbor:ShepherdEnvironment", "--ek", f"image={sys.argv[2]}"]
    subprocess.run([harbor, "run", "-p", "tasks", "-a", sys.argv[3], "-o", "jobs", *plugin], env=env, check=True)
    """


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0), ("busy:Busy", 1)])
def test_harbor_runs_trials_in_our_sandbox(project, rootfs, agent, reward):
    make_task(project / "tasks/one")
    make_task(project / "tasks/offline", toml='[environment]\nnetwork_mode = "no-network"')
    write(project / "busy.py", AGENT)
    in_namespaces(["--net"], "ip link set lo up", SCRIPT, project, rootfs, agent)
    results = [json.loads(path.read_text()) for path in project.glob("jobs/*/*/result.json")]
    assert [each["exception_info"] or each["verifier_result"]["rewards"] for each in results] == [
        {"reward": reward}
    ] * 2
    branches = [each["name"] for each in json_value(project, "ls")]
    assert len(branches) == 2
    assert float(cli(project, "show", f"{branches[0]}:/logs/verifier/reward.txt").stdout) == reward
    if agent == "busy:Busy":
        logs = next(project.glob("jobs/*/one*/agent"))
        assert [path.name for path in logs.iterdir()] == ["copy"]
        assert (logs / "copy").read_text() == (project / "src/app.py").read_text()
        with sp.Store(project) as store:
            keys = [key for (key,) in store.graph.database.rows("SELECT id FROM objects")]
            assert not any(b"sk-precious" in store.graph.objects.get(key) for key in keys)
