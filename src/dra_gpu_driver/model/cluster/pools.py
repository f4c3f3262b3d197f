"""ResourceSlices of every driver, and the pools that they add up to."""

import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.cluster.capacity import Capacity, parse_capacity
from dra_gpu_driver.model.cluster.nodes import NodeSelector, parse_node_selector
from dra_gpu_driver.model.cluster.taints import Taint, parse_taints
from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME
from dra_gpu_driver.model.devices import DRIVER_NAME, Attribute, DeviceType, Version

OWN_DRIVERS = (DRIVER_NAME, CPU_DRIVER_NAME)

DeviceKey = tuple[str, str, str]
"""Driver, pool and name."""


@dataclass(frozen=True, slots=True)
class Offer:
    """A published device. An attribute of the driver's own domain may be named with or without it."""

    key: DeviceKey
    attributes: Mapping[str, Attribute]
    capacity: Mapping[str, Capacity]
    shareable: bool
    taints: tuple[Taint, ...]

    @property
    def driver(self) -> str:
        return self.key[0]

    @property
    def name(self) -> str:
        return self.key[2]

    @property
    def is_placeholder(self) -> bool:
        return self.attributes.get("type") == DeviceType.PLACEHOLDER and self.driver in OWN_DRIVERS

    def attribute(self, qualified_name: str) -> Attribute | None:
        found = self.attributes.get(qualified_name)
        return self.attributes.get(qualified_name.removeprefix(f"{self.driver}/")) if found is None else found


@dataclass(frozen=True, slots=True)
class Slice:
    driver: str
    pool: str
    generation: int
    slice_count: int
    node: str
    """Empty if the devices are not one node's."""
    node_selector: NodeSelector | None
    offers: tuple[Offer, ...]


@dataclass(frozen=True, slots=True)
class TaintRule:
    """An empty field selects everything."""

    selector: DeviceKey
    taints: tuple[Taint, ...]

    def applies_to(self, offer: Offer) -> bool:
        return all(wanted in ("", actual) for wanted, actual in zip(self.selector, offer.key, strict=True))


@dataclass(frozen=True, slots=True)
class Pool:
    """The slices of a pool's newest generation."""

    driver: str
    name: str
    node: str
    node_selector: NodeSelector | None
    offers: tuple[Offer, ...]
    slices_found: int
    slices_expected: int

    @property
    def is_complete(self) -> bool:
        return self.slices_found == self.slices_expected

    @property
    def repeated_name(self) -> str | None:
        """It makes the pool invalid. The API server rules it out within one slice."""
        if self.slices_found == 1:
            return None
        counts = Counter(offer.name for offer in self.offers)
        return next((name for name, count in counts.items() if count > 1), None)


def gather_pools(slices: Iterable[Slice], rules: Collection[TaintRule]) -> list[Pool]:
    by_pool: dict[tuple[str, str], list[Slice]] = defaultdict(list)
    for each in slices:
        by_pool[each.driver, each.pool].append(each)
    pools = []
    for (driver, name), members in by_pool.items():
        first = max(members, key=lambda each: each.generation)
        newest = [each for each in members if each.generation == first.generation]
        offers = tuple(_tainted(offer, rules) if rules else offer for each in newest for offer in each.offers)
        pools.append(
            Pool(driver, name, first.node, first.node_selector, offers, len(newest), first.slice_count)
        )
    return pools


def _tainted(offer: Offer, rules: Iterable[TaintRule]) -> Offer:
    added = tuple(taint for rule in rules if rule.applies_to(offer) for taint in rule.taints)
    return replace(offer, taints=offer.taints + added) if added else offer


def parse_slice(resource_slice: Json) -> Slice:
    spec = resource_slice["spec"]
    driver, pool = sys.intern(spec["driver"]), spec["pool"]
    offers: list[Offer] = []
    for device in spec.get("devices") or ():  # null in an empty slice
        # A slice's placeholders are all alike, and four times as many as its GPUs. One stands for them.
        repeats = offers and offers[-1].is_placeholder
        if not (repeats and device.get("attributes", {}).get("type") == {"string": DeviceType.PLACEHOLDER}):
            offers.append(_parse_offer(device, driver, pool["name"]))
    return Slice(
        driver,
        pool["name"],
        pool.get("generation", 0),
        pool["resourceSliceCount"],
        spec.get("nodeName", ""),
        parse_node_selector(spec.get("nodeSelector")),
        tuple(offers),
    )


def _parse_offer(device: Json, driver: str, pool: str) -> Offer:
    return Offer(
        (driver, pool, device["name"]),
        {sys.intern(name): _parse_attribute(value) for name, value in device.get("attributes", {}).items()},
        {sys.intern(name): parse_capacity(value) for name, value in device.get("capacity", {}).items()},
        bool(device.get("allowMultipleAllocations")),
        parse_taints(device.get("taints", ())),
    )


def _parse_attribute(attribute: Json) -> Attribute:
    ((kind, value),) = attribute.items()
    if isinstance(value, int):
        return value
    return Version(sys.intern(value)) if kind == "version" else sys.intern(str(value))


def parse_taint_rule(rule: Json) -> TaintRule | None:
    """None if it selects nothing, or selects by class or CEL, which only 1.34's alpha API can."""
    selector = rule["spec"].get("deviceSelector")
    if selector is None or selector.keys() - {"driver", "pool", "device"}:
        return None
    key = (selector.get("driver", ""), selector.get("pool", ""), selector.get("device", ""))
    return TaintRule(key, parse_taints([rule["spec"]["taint"]]))
