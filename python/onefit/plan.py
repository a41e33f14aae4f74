"""What a run will take and what it took, as plain values. All sizes are bytes."""

from dataclasses import dataclass, field
from typing import Any, Self

from onefit import _core

MemoryReport = dict[str, dict[str, Any]]


def _pick(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


@dataclass(frozen=True)
class DevicePlan:
    arena: int  # Everything that the engine allocates, at its worst moment.
    overhead: int  # An estimate of what the driver and libraries hold.
    total: int
    minimum: int  # The smallest budget, overhead included, with which the run can go at all.
    budget: int
    parts: dict[str, int]  # The arena by purpose.
    phases: dict[str, int]  # The arena that each phase needs.


@dataclass(frozen=True)
class Plan:
    """Prints as a table."""

    fits: bool
    host: int
    settings: dict[str, int]
    devices: dict[str, DevicePlan]
    table: str = field(compare=False)
    estimates: dict[str, float] = field(default_factory=dict, compare=False)  # Of time.

    @classmethod
    def from_core(cls, plan: _core.Plan) -> Self:
        devices = {name: DevicePlan(**_pick(each, *DevicePlan.__annotations__)) for name, each in plan.devices.items()}
        return cls(plan.fits, plan.host, plan.settings, devices, plan.table().rstrip(), plan.estimates)

    def to_dict(self) -> dict[str, Any]:
        shown = ("arena", "overhead", "total", "minimum", "parts")
        devices = {name: _pick(device, *shown) for name, device in self.devices.items()}
        return {**_pick(self, "fits", "host", "settings", "estimates"), "devices": devices}

    def __repr__(self) -> str:
        return self.table


def memory_report(usage: dict[str, _core.DeviceUsage]) -> MemoryReport:
    return {name: _pick(device, "arena", "peak", "overhead", "others", "parts") for name, device in usage.items()}
