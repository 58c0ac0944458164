"""Shepherd: record an agent, fork it at any step, and carry on.

The public names are in `_api`, which is imported on first use so that the command line and the sandbox helper
start quickly.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        api = import_module("shepherd._api") if name == "__all__" or not name.startswith("_") else None
        if api is None or name not in (*api.__all__, "__all__"):
            raise AttributeError(f"module 'shepherd' has no attribute {name!r}")
        globals()[name] = value = getattr(api, name)
        return value

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
