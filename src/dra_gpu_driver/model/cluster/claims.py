"""ResourceClaims with what they ask of every driver and what they got, and DeviceClasses."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from dra_gpu_driver.model.claims import Json, parse_selectors
from dra_gpu_driver.model.cluster.capacity import Amount, parse_amounts
from dra_gpu_driver.model.cluster.nodes import NodeSelector, parse_node_selector
from dra_gpu_driver.model.cluster.pools import DeviceKey
from dra_gpu_driver.model.cluster.taints import Toleration, parse_tolerations
from dra_gpu_driver.model.devices import DRIVER_NAME
from dra_gpu_driver.model.parts import part_names, whole_name


@dataclass(frozen=True, slots=True)
class Ask:
    """An `exactly`, or one alternative under `firstAvailable`."""

    name: str
    """`main`, or `main/sub` for an alternative."""
    device_class: str
    count: int | None
    """None for `All`."""
    capacity: Mapping[str, Amount]
    selectors: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    admin_access: bool = False

    @property
    def main_request(self) -> str:
        return self.name.partition("/")[0]


@dataclass(frozen=True, slots=True)
class Constraint:
    attribute: str
    distinct: bool
    requests: tuple[str, ...]

    def applies_to(self, ask: Ask) -> bool:
        return not self.requests or ask.name in self.requests or ask.main_request in self.requests

    @property
    def parts(self) -> tuple[str, ...]:
        """The requests that admission made of one, if this is what keeps them on different GPUs."""
        names = list(self.requests)
        is_split = self.distinct and len(names) > 1 and names == part_names(names[0], len(names))
        return self.requests if is_split and self.attribute == f"{DRIVER_NAME}/uuid" else ()

    def __str__(self) -> str:
        return f"{'distinctAttribute' if self.distinct else 'matchAttribute'}: {self.attribute}"


@dataclass(frozen=True, slots=True)
class Demand:
    requests: tuple[tuple[Ask, ...], ...]
    """Each request's alternatives, best first."""
    constraints: tuple[Constraint, ...] = ()

    def as_written(self) -> Iterator[tuple[tuple[Ask, ...], int]]:
        """Each request with the number of its parts. The first part stands for the others."""
        splits = {each.parts[0]: each.parts for each in self.constraints if each.parts}
        later = {name for parts in splits.values() for name in parts[1:]}
        for asks in self.requests:
            if asks and asks[0].name not in later:
                yield asks, len(splits.get(asks[0].name, ())) or 1


@dataclass(frozen=True, slots=True)
class Booking:
    """One device, or one share of it, that the scheduler holds for a request."""

    request: str
    """The name by which containers refer to it."""
    device: DeviceKey
    admin_access: bool
    consumed: Mapping[str, Amount] | None
    """None if the device is held whole."""


@dataclass(frozen=True, slots=True)
class ClusterClaim:
    namespace: str
    name: str
    demand: Demand
    allocated: bool = False
    bookings: tuple[Booking, ...] = ()
    node_selector: NodeSelector | None = None
    """Where the allocation can be used."""
    consumers: tuple[str, ...] = ()
    """The names in `reservedFor`."""
    deleting: bool = False


@dataclass(frozen=True, slots=True)
class DeviceClass:
    name: str
    selectors: tuple[str, ...]
    extended_resource: str
    created: str


def parse_device_class(device_class: Json) -> DeviceClass:
    metadata, spec = device_class["metadata"], device_class["spec"]
    return DeviceClass(
        metadata["name"],
        parse_selectors(spec),
        spec.get("extendedResourceName", ""),
        metadata.get("creationTimestamp", ""),
    )


def parse_cluster_claim(claim: Json) -> ClusterClaim:
    metadata, status = claim["metadata"], claim.get("status", {})
    allocation = status.get("allocation", {})
    return ClusterClaim(
        sys.intern(metadata["namespace"]),
        metadata["name"],
        _shared_demand(json.dumps(claim["spec"].get("devices", {}))),
        "allocation" in status,
        tuple(map(_parse_booking, allocation.get("devices", {}).get("results", ()))),
        parse_node_selector(allocation.get("nodeSelector")),
        tuple(consumer["name"] for consumer in status.get("reservedFor", ())),
        "deletionTimestamp" in metadata,
    )


def _parse_booking(result: Json) -> Booking:
    shared = "shareID" in result or "consumedCapacity" in result
    return Booking(
        sys.intern(whole_name(result["request"].partition("/")[0])),
        (sys.intern(result["driver"]), sys.intern(result["pool"]), sys.intern(result["device"])),
        bool(result.get("adminAccess")),
        _shared_amounts(tuple(result.get("consumedCapacity", {}).items())) if shared else None,
    )


@lru_cache(maxsize=1024)
def _shared_amounts(amounts: tuple[tuple[str, str], ...]) -> Mapping[str, Amount]:
    return parse_amounts(dict(amounts))


@lru_cache(maxsize=256)
def _shared_demand(text: str) -> Demand:
    """The claims of one template then have one object between them."""
    devices = json.loads(text)
    return Demand(
        tuple(map(_parse_request, devices.get("requests") or ())),
        tuple(
            Constraint(
                each.get("matchAttribute") or each.get("distinctAttribute", ""),
                "matchAttribute" not in each,
                tuple(each.get("requests", ())),
            )
            for each in devices.get("constraints", ())
        ),
    )


def _parse_request(request: Json) -> tuple[Ask, ...]:
    if "exactly" in request:
        return (_parse_ask(request["name"], request["exactly"]),)
    return tuple(
        _parse_ask(f"{request['name']}/{each['name']}", each) for each in request.get("firstAvailable", ())
    )


def _parse_ask(name: str, ask: Json) -> Ask:
    return Ask(
        name,
        ask["deviceClassName"],
        None if ask.get("allocationMode") == "All" else ask.get("count", 1),
        parse_amounts(ask.get("capacity", {}).get("requests", {})),
        parse_selectors(ask),
        parse_tolerations(ask),
        bool(ask.get("adminAccess")),
    )
