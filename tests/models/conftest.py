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
