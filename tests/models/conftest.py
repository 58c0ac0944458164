import pytest
from model_server import PROVIDERS, ModelServer

import shepherd as sp


@pytest.fixture
def server(monkeypatch, no_outside_settings):
    """The SDKs point at it. A test gives it a script."""
    with ModelServer([]) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture
async def scope(project, server, provider):
    """A scope whose model is the server, through each wire format in turn."""
    async with sp.open(project, model=f"{provider}:test") as scope:
        yield scope
