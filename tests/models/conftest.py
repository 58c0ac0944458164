import pytest
from model_server import PROVIDERS

import shepherd as sp


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
async def scope(project, server, provider):
    """A scope whose model is the server, through each wire format in turn."""
    async with sp.open(project, model=f"{provider}:test") as scope:
        yield scope


@pytest.fixture(autouse=True)
def no_stored_logins(monkeypatch, tmp_path, no_outside_settings):
    """With no key, an SDK looks in the home directory."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def waits(monkeypatch):
    """The waits between tries, which are listed here and take no time."""
    found = []

    async def sleep(seconds):
        found.append(seconds)

    monkeypatch.setattr("shepherd.models.hosted.sleep", sleep)
    return found


@pytest.fixture
def reach(server, monkeypatch):
    """A function that leads a model's provider to the server, and gives the model back."""

    def lead(model):
        for name, value in server.env_of(model.partition(":")[0]).items():
            monkeypatch.setenv(name, value)
        return model

    return lead


@pytest.fixture
def models_file(monkeypatch, tmp_path):
    """A function that writes the user's file of models, in its usual place."""
    (folder := tmp_path / "config" / "shepherd").mkdir(parents=True)
    monkeypatch.delenv("SHEPHERD_MODELS")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder.parent))
    return (folder / "models.toml").write_text
