"""Devices → the contents of the node's ResourceSlices."""

from collections.abc import Sequence
from dataclasses import dataclass

from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.cpus import CPU
from dra_gpu_driver.model.devices import MEMORY, PLACEHOLDER_PREFIX, SLOTS, Attribute, Device, Taint, Version
from dra_gpu_driver.model.quantity import MIB

# The 1.34 scheduler checks a request's k-th pick against the k-th device of the slice, whichever device it
# picked, and panics past the slice's end. A claim has at most 32 results, so 32 roomy devices that no class
# selects absorb every such check.
PLACEHOLDERS_PER_SLICE = 32
# Should a careless class hand placeholders out, they still must not fill up, or they would block the node.
_PLACEHOLDER_HEADROOM = 1024
_PLACEHOLDER_VALUES: dict[type, Attribute] = {str: "placeholder", int: -1, Version: Version("0.0.0")}
PLACEHOLDER_TAINT = Taint("gpu.dra.internal/placeholder")
# A slice with taints holds at most 64 devices.
_DEVICES_PER_SLICE = 64 - PLACEHOLDERS_PER_SLICE


@dataclass(frozen=True)
class Layout:
    """How devices can be offered on this cluster."""

    sharing: bool
    placeholders: bool
    taints: bool


def slice_contents(devices: Sequence[Device], layout: Layout) -> list[list[Json]]:
    """The devices of each slice, in the order given."""
    contents = []
    for number, start in enumerate(range(0, len(devices), _DEVICES_PER_SLICE)):
        members = devices[start : start + _DEVICES_PER_SLICE]
        head = _placeholders(members, number, tainted=layout.taints) if layout.placeholders else []
        contents.append(head + [encode_device(device) for device in members])
    return contents


def encode_device(device: Device, headroom: int = 1) -> Json:
    encoded: Json = {
        "name": device.name,
        "attributes": {name: _encode_attribute(value) for name, value in device.attributes.items()},
        "capacity": {
            name: {"value": _encode_amount(name, amount * headroom)}
            for name, amount in device.capacity.items()
        },
    }
    if device.taint:
        value = {"value": device.taint.value} if device.taint.value else {}
        encoded["taints"] = [{"key": device.taint.key, **value, "effect": "NoSchedule"}]
    if device.shareable:
        encoded["allowMultipleAllocations"] = True
        for name, amount in device.capacity.items():
            encoded["capacity"][name]["requestPolicy"] = _request_policy(name, amount, device.fractional)
    return encoded


def _placeholders(members: Sequence[Device], slice_number: int, *, tainted: bool) -> list[Json]:
    # Every name that a device has, so that no selector fails on a placeholder before it is ruled out.
    attributes = {
        name: _PLACEHOLDER_VALUES[type(value)]
        for device in members
        for name, value in device.attributes.items()
    }
    names = dict.fromkeys(name for device in members for name in device.capacity)
    capacity = {name: max(1, *(device.capacity.get(name, 0) for device in members)) for name in names}
    taint = PLACEHOLDER_TAINT if tainted else None
    first = slice_number * PLACEHOLDERS_PER_SLICE
    return [
        encode_device(
            Device(f"{PLACEHOLDER_PREFIX}{n}", attributes, capacity, True, taint), _PLACEHOLDER_HEADROOM
        )
        for n in range(first, first + PLACEHOLDERS_PER_SLICE)
    ]


def _request_policy(name: str, amount: int, fractional: bool) -> Json:
    default = {MEMORY: amount, SLOTS: 1, CPU: 1}.get(name, 0)
    # From 0, so that admin access can ask for nothing and fit on a full GPU.
    valid_range = {"min": "0", "max": _encode_amount(name, amount)}
    if not fractional:
        valid_range["step"] = _encode_amount(name, MIB if name == MEMORY else 1)
    return {"default": _encode_amount(name, default), "validRange": valid_range}


def _encode_amount(capacity_name: str, amount: int) -> str:
    return f"{amount // MIB}Mi" if capacity_name == MEMORY else str(amount)


def _encode_attribute(value: Attribute) -> Json:
    if isinstance(value, Version):
        return {"version": value.text}
    return {"int" if isinstance(value, int) else "string": value}
