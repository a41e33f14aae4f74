"""Which device each rank of a run has, and who starts its worker."""

from typing import Any

from onefit import _core
from onefit.options import unsupported
from onefit.ranks import launchers

_BACKENDS = (None, "mp", "ray", "external_launcher")


def place(options: _core.EngineOptions, backend: Any) -> None:
    """Under a launcher this does not return but on rank 0. With neither that nor Ray, the engine starts its own."""
    if options.target:
        return
    several = "," in options.device or options.tensor_parallel_size > 1
    if several and backend not in _BACKENDS:
        raise unsupported("distributed_executor_backend", backend, 'Give "mp" or "ray".')
    if launch := launchers.find_launch():
        launch.place(options)
    elif several and backend == "ray":
        from onefit.ranks import on_ray

        on_ray.place(options)


def count_replicas(options: _core.EngineOptions) -> int:
    return max(1, len(options.device.split(",")) // max(1, options.tensor_parallel_size))
