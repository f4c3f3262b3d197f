"""The devices that the two drivers publish, as their ResourceSlices tell."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from dra_gpu_driver.admission.facts import GpuSize
from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME, Mode
from dra_gpu_driver.model.devices import DRIVER_NAME, MEMORY, SLOTS, Attribute, Device, DeviceType, Version
from dra_gpu_driver.model.errors import ClaimError
from dra_gpu_driver.model.quantity import parse_quantity
from dra_gpu_driver.selectors.matcher import Matcher

_REMEMBERED_SELECTORS = 64

_matcher = lru_cache(maxsize=256)(Matcher)


def selects(driver: str, selectors: Sequence[str], device: Device) -> bool:
    """False also if a selector cannot be evaluated: the scheduler would not pick the device either."""
    try:
        return not selectors or _matcher(driver, tuple(selectors)).matches(device)
    except ClaimError:
        return False


@dataclass(frozen=True)
class Slice:
    driver: str
    pool: str
    devices: Sequence[Device]
    """Without the placeholders."""
    placeholder: Device | None
    """One stands for all: they differ only in name, which selectors cannot see."""
    _matches: dict[tuple[str, ...], list[Device]] = field(default_factory=dict, compare=False)

    def matching(self, selectors: Sequence[str]) -> list[Device]:
        key = tuple(selectors)
        found = self._matches.get(key)
        if found is None:
            if len(self._matches) >= _REMEMBERED_SELECTORS:
                self._matches.clear()
            found = self._matches[key] = [each for each in self.devices if selects(self.driver, key, each)]
        return found


def parse_slice(item: Json) -> Slice:
    spec = item["spec"]
    real: list[Json] = []
    placeholders: list[Json] = []
    for device in spec.get("devices") or ():
        is_placeholder = device.get("attributes", {}).get("type") == {"string": DeviceType.PLACEHOLDER}
        (placeholders if is_placeholder else real).append(device)
    placeholder = _parse_device(placeholders[0]) if placeholders else None
    return Slice(spec["driver"], spec["pool"]["name"], list(map(_parse_device, real)), placeholder)


def _parse_device(device: Json) -> Device:
    attributes = {name: _parse_attribute(value) for name, value in device.get("attributes", {}).items()}
    if attributes.get("type") == DeviceType.UNAVAILABLE:
        attributes["type"] = DeviceType.GPU.value  # so `All` waits for it, as it does for a tainted one
    return Device(
        device["name"],
        attributes,
        {name: int(parse_quantity(each["value"])) for name, each in device.get("capacity", {}).items()},
        shareable=bool(device.get("allowMultipleAllocations")),
    )


def _parse_attribute(encoded: Json) -> Attribute:
    value: Attribute = Version(encoded["version"]) if "version" in encoded else next(iter(encoded.values()))
    return value


@dataclass(frozen=True)
class Inventory:
    slices: Callable[[str], Iterable[Slice]]
    """Of a driver."""

    def gpu_sizes(self, selectors: Sequence[str]) -> set[GpuSize]:
        sizes = {
            (device.capacity.get(MEMORY, 0), device.capacity.get(SLOTS, 0))
            for each in self.slices(DRIVER_NAME)
            for device in each.matching(selectors)
            if device.shareable and device.attributes.get("type") != DeviceType.MIG_PARENT
        }
        return {GpuSize(*size) for size in sizes}

    def cpus_per_unit(self, selectors: Sequence[str]) -> int:
        pools = (device for each in self.slices(CPU_DRIVER_NAME) for device in each.matching(selectors))
        return max(map(_threads_per_unit, pools), default=1)


def _threads_per_unit(device: Device) -> int:
    threads = device.attributes.get("threadsPerCore")
    return threads if isinstance(threads, int) and device.attributes.get("type") == Mode.EXCLUSIVE else 1
