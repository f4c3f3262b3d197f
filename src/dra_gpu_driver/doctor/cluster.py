"""The checks on what the API server holds."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dra_gpu_driver.doctor.findings import Finding, Level
from dra_gpu_driver.model.claims import Json, parse_selectors
from dra_gpu_driver.model.classes import ALL_CLASSES
from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME, Mode
from dra_gpu_driver.model.devices import DRIVER_NAME, Device, DeviceType
from dra_gpu_driver.model.errors import ClaimError
from dra_gpu_driver.model.labels import MAINTENANCE_LABEL, is_in_maintenance
from dra_gpu_driver.publish.slices import Layout
from dra_gpu_driver.selectors.matcher import Matcher

_ALL_COMPONENTS = "on the API server, scheduler, controller manager and kubelet"
_COMPETING_DRIVERS = ("gpu.nvidia.com", "hami-core-gpu.project-hami.io")
_COMPETING_RESOURCES = ("nvidia.com/gpu", "aliyun.com/gpu-mem", "tencent.com/vcuda-core")


@dataclass(frozen=True)
class ClusterFacts:
    layout: Layout | None
    """None if the caller may not probe the gates."""
    lacks_taint_rules: bool
    """The API that a 1.34 scheduler waits for when it has device taints."""
    classes: Sequence[Json]
    slices: Sequence[Json]
    claims: Sequence[Json]
    nodes: Sequence[Json]


def check_cluster(facts: ClusterFacts) -> Iterator[Finding]:
    ours = [item for item in facts.slices if item["spec"]["driver"] in (DRIVER_NAME, CPU_DRIVER_NAME)]
    yield from _check_gates(facts)
    yield from _check_scheduler(ours, facts.claims)
    yield from _check_classes(facts.classes)
    yield from _check_slices(ours)
    gpu_nodes = {item["spec"].get("nodeName") for item in ours if item["spec"]["driver"] == DRIVER_NAME}
    competing = {
        item["spec"].get("nodeName") for item in facts.slices if item["spec"]["driver"] in _COMPETING_DRIVERS
    }
    for node in facts.nodes:
        if node["metadata"]["name"] in gpu_nodes:
            yield from _check_node_object(node, has_competing_slices=node["metadata"]["name"] in competing)


def _check_gates(facts: ClusterFacts) -> Iterator[Finding]:
    if facts.layout is None:
        yield Finding(
            "gates", Level.SKIPPED, "The gates are not checked.", "Run this as a cluster administrator."
        )
        return
    for gate, is_on, loss in (
        ("DRAConsumableCapacity", facts.layout.sharing, "a request for a share gets a whole GPU"),
        (
            "DRADeviceTaints",
            facts.layout.taints,
            "a sick GPU is taken out of its class instead of being tainted",
        ),
    ):
        if is_on:
            yield Finding("gates", Level.OK, f"{gate} is on.")
        else:
            yield Finding(
                "gates", Level.WARNING, f"{gate} is off, so {loss}.", f"Turn it on {_ALL_COMPONENTS}."
            )
    if facts.layout.taints and facts.lacks_taint_rules:
        text = "With DRADeviceTaints on, the 1.34 scheduler places no pod until v1alpha3 is served."
        yield Finding(
            "gates", Level.ERROR, text, "Give the API server --runtime-config=resource.k8s.io/v1alpha3=true."
        )


def _check_scheduler(slices: Sequence[Json], claims: Sequence[Json]) -> Iterator[Finding]:
    """Its gates cannot be read, but they show in what it allocates."""
    shareable = {
        (item["spec"]["pool"]["name"], device["name"])
        for item in slices
        for device in item["spec"].get("devices") or ()
        if device.get("allowMultipleAllocations")
    }
    has_shares = {
        "shareID" in result
        for claim in claims
        for result in claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
        if result["driver"] == DRIVER_NAME and (result["pool"], result["device"]) in shareable
    }
    if has_shares == {False}:
        text = "GPUs are shareable, but every claim on them was allocated without a share."
        yield Finding("gates", Level.WARNING, text, "Check that the scheduler has DRAConsumableCapacity on.")


def _check_classes(classes: Sequence[Json]) -> Iterator[Finding]:
    names = {item["metadata"]["name"] for item in classes}
    if missing := [name for name in ALL_CLASSES if name not in names]:
        text = f"There is no DeviceClass {' and no '.join(missing)}."
        yield Finding(
            "classes",
            Level.ERROR if DRIVER_NAME in missing else Level.WARNING,
            text,
            "Install the chart with deviceClass.create=true.",
        )
    else:
        yield Finding("classes", Level.OK, f"{', '.join(ALL_CLASSES)} exist.")
    placeholder = Device("placeholder-0", {"type": DeviceType.PLACEHOLDER.value}, {}, shareable=True)
    for item, (driver, kind) in itertools.product(
        classes, ((DRIVER_NAME, DeviceType.GPU), (CPU_DRIVER_NAME, Mode.EXCLUSIVE))
    ):
        try:
            is_careless = Matcher(driver, parse_selectors(item["spec"])).matches(placeholder)
        except ClaimError:  # it asks for more than the driver's name
            continue
        if is_careless:
            text = f"DeviceClass {item['metadata']['name']} also selects the placeholders of {driver}."
            fix = f'Add a selector such as device.attributes["{driver}"].type == "{kind}".'
            yield Finding("classes", Level.ERROR, text, fix)


def _check_slices(slices: Sequence[Json]) -> Iterator[Finding]:
    if not slices:
        fix = "Install the chart. If it is installed, see the findings on its pods and nodes."
        yield Finding("slices", Level.ERROR, f"No node publishes a device of {DRIVER_NAME}.", fix)
    by_pool = defaultdict(list)
    for item in slices:
        by_pool[item["spec"]["driver"], item["spec"]["pool"]["name"]].append(item["spec"])
    for (driver, node), specs in by_pool.items():
        newest = max((spec["pool"] for spec in specs), key=lambda pool: pool["generation"])
        if sum(spec["pool"] == newest for spec in specs) == newest["resourceSliceCount"]:
            yield Finding("slices", Level.OK, f"The pool of {driver} is complete.", nodes=(node,))
        else:
            text = f"The pool of {driver} is incomplete, so the scheduler cannot use all of it."
            yield Finding(
                "slices", Level.ERROR, text, "See the plugin's log for why it cannot publish.", (node,)
            )


def _check_node_object(node: Json, *, has_competing_slices: bool) -> Iterator[Finding]:
    here, status = (node["metadata"]["name"],), node.get("status", {})
    if re.match(r"v1\.34\.[01](?![0-9])", status.get("nodeInfo", {}).get("kubeletVersion", "")):
        text = "Kubelets 1.34.0 and 1.34.1 hang after 30 idle minutes on a DRA connection."
        yield Finding("kubelet", Level.ERROR, text, "Upgrade to 1.34.2 or newer.", here)
    offers = [name for name in _COMPETING_RESOURCES if status.get("allocatable", {}).get(name, "0") != "0"]
    if offers or has_competing_slices:
        rival = f"A device plugin offers {', '.join(offers)}" if offers else "Another DRA driver offers GPUs"
        fix = "Remove it from the node, or keep this driver off the node."
        yield Finding("competitors", Level.ERROR, f"{rival}, so each GPU can be handed out twice.", fix, here)
    if is_in_maintenance(node["metadata"].get("labels", {})):
        fix = f"When the work is done, remove the label {MAINTENANCE_LABEL}, or let the GPU Operator finish."
        yield Finding(
            "health", Level.WARNING, "The node is in maintenance, so its GPUs take no claims.", fix, here
        )
