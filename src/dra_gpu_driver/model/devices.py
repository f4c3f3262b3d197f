"""GPUs, and the devices that they are offered as."""

from collections.abc import Mapping
from dataclasses import dataclass

DRIVER_NAME = "gpu.dra.internal"
PLACEHOLDER_PREFIX = "placeholder-"

MEMORY = "memory"
COMPUTE = "compute"
SLOTS = "slots"
FULL_COMPUTE_PERCENT = 100


@dataclass(frozen=True)
class Version:
    """Strict semver, which is all that the API server takes."""

    text: str


Attribute = str | int | Version


@dataclass(frozen=True)
class Device:
    """What the scheduler and selectors see. A name without a domain is in the driver's."""

    name: str
    attributes: Mapping[str, Attribute]
    capacity: Mapping[str, int]
    shareable: bool


@dataclass(frozen=True)
class Gpu:
    uuid: str
    minor: int
    """Of /dev/nvidiaN. It can change at a reboot, so it must never be stored."""
    memory_bytes: int
    """What programs can use: the total less the driver's reserve, in whole MiB."""
    attributes: Mapping[str, Attribute]

    @property
    def device_name(self) -> str:
        return self.uuid.lower()

    def as_device(self, *, shareable: bool, slots: int) -> Device:
        capacity = {MEMORY: self.memory_bytes}
        if shareable:
            capacity |= {COMPUTE: FULL_COMPUTE_PERCENT, SLOTS: slots}
        return Device(self.device_name, self.attributes, capacity, shareable)
