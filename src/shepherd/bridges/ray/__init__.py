"""Running rollouts on a Ray cluster."""

from importlib.util import find_spec

from shepherd.errors import ShepherdError

if find_spec("ray") is None:
    raise ShepherdError(
        "Ray is not installed. Install Shepherd with its ray extra, on every node: pip install '.[ray]'"
    )

from shepherd.bridges.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
