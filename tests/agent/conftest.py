from models.conftest import provider, scope  # noqa: F401
