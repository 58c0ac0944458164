"""Running rollouts on a Ray cluster."""

from importlib.util import find_spec

from shepherd.errors import ShepherdError
from shepherd.extras import advice

if find_spec("ray") is None:
    raise ShepherdError("Ray is not installed, and every node needs it.", hint=f"{advice('ray')}")

from shepherd.bridges.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
