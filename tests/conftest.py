import gc
import os
import signal
import warnings

import helpers
import preloaded
import pytest
from helpers import cli, store_of
from model_server import ModelServer
from roots import make_root

import shepherd as sp
from shepherd.sandbox.overlay.ownership import subordinate_ids
from shepherd.sandbox.overlay.removal import remove_with_layers
from shepherd.sandbox.portable.backend import landlock_version
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.storage import datahome

OUTSIDE_SETTINGS = (
    *("SHEPHERD_", "OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "CLOUDSDK_", "AWS_", "AZURE_"),
    *("CLAUDE_", "CODEX_"),
    *("DEEPSEEK_", "OPENROUTER_", "OLLAMA_", "LOCAL_", "VLLM_", "SGLANG_", "LLAMACPP_", "TINKER_", "WANDB_"),
)


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="run the crash, leak, size and property tests at full scale"
    )
    parser.addoption(
        "--preload", action="store_true", help="fork the command from a process that has its imports"
    )
    parser.addoption(
        "--no-skips", action="store_true", help="fail if a test is skipped, as for a missing extra"
    )


@pytest.fixture(scope="session", autouse=True)
def fork_server(request):
    helpers.fork_server = server = preloaded.Server() if request.config.getoption("--preload") else None
    yield
    if server:
        server.close()


def pytest_sessionfinish(session):
    if session.config.getoption("--no-skips") and session.config.pluginmanager.get_plugin(
        "terminalreporter"
    ).stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if config.getoption("--full") or not item.get_closest_marker("full")]


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    # A shell starts its background jobs with Ctrl-C ignored, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(50_000)  # As the command does.
    if hasattr(config, "workerinput") and not config.getoption("--full"):
        os.environ.pop(
            "COVERAGE_PROCESS_CONFIG", None
        )  # Coverage would add 0.1 s to each start of the command.


@pytest.fixture
def scale(request):
    """Picks the first of two amounts, or with --full the second."""
    return lambda short, full: full if request.config.getoption("--full") else short


@pytest.fixture(scope="session", autouse=True)
def own_homes(tmp_path_factory):
    """Stores and caches stay among the tests' files, those of fixtures that outlast a test too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "data"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        yield


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """No test may reach a real provider, or the store and model of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(OUTSIDE_SETTINGS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SHEPHERD_MODELS", os.devnull)


@pytest.fixture
def server(monkeypatch, no_outside_settings):
    """The SDKs point at it. A test gives it a script."""
    with ModelServer([]) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=["overlay", "portable"])
def backend(request, monkeypatch, no_outside_settings):
    """Runs a test on each backend. Other tests use the default."""
    if request.param == "portable" and not landlock_version():
        pytest.skip("needs Landlock")
    monkeypatch.setenv("SHEPHERD_BACKEND", request.param)
    return request.param


@pytest.fixture
def project(tmp_path):
    path = tmp_path / "project"
    (path / "src").mkdir(parents=True)
    (path / "README").write_text("hello\n")
    (path / "src" / "app.py").write_text("one = 1\ntwo = 2\nthree = 3\nfour = 4\nfive = 5\n")
    yield path
    if store := datahome.find(str(path)):
        remove_with_layers(store)
    remove_tree(str(path))


@pytest.fixture
async def root(project):
    """A scope on a new branch of `project`."""
    async with sp.open(project) as scope:
        yield scope


@pytest.fixture(scope="session")
def rootfs(tmp_path_factory):
    """A small root filesystem, which has the user ann. Do not change it."""
    return make_root(tmp_path_factory.mktemp("rootfs"))


@pytest.fixture
def owners(project):
    """Whether images have real owners here. Where they have not, the warning about that is no error."""
    flat = os.geteuid() != 0 and not subordinate_ids()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if flat else "error", ".*owners are flattened")
        yield not flat
    if subordinate_ids() and store_of(project):  # Nothing else can remove what those ids own.
        cli(project, "gc", "--cache")
