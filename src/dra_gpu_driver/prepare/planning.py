"""Claim + GPUs → plan, or the reason why there is none."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping

from dra_gpu_driver.model.claims import Claim, Result
from dra_gpu_driver.model.devices import (
    COMPUTE,
    DRIVER_NAME,
    FULL_COMPUTE_PERCENT,
    MEMORY,
    PLACEHOLDER_PREFIX,
    SLOTS,
    Gpu,
)
from dra_gpu_driver.model.errors import ClaimError, Reason
from dra_gpu_driver.model.grants import Access, Grant, Plan


def plan_claim(claim: Claim, gpus: Mapping[str, Gpu], node_name: str) -> Plan:
    """`gpus` are the node's, by device name."""
    if not claim.results:
        raise ClaimError(
            Reason.NOT_ALLOCATED,
            f"the claim is not allocated to a device of {DRIVER_NAME}. "
            "Let the scheduler place the pod: do not set spec.nodeName.",
        )
    _refuse_config(claim)
    grants = []
    for position, result in enumerate(claim.results):
        gpu = _allocated_gpu(result, gpus, node_name)
        access, memory_bytes, compute_percent = _entitlement(result, gpu)
        grants.append(
            Grant(
                id=_grant_id(claim.ref.uid, position, result),
                request=result.main_request,
                device=result.device,
                share_id=result.share_id,
                gpu_uuid=gpu.uuid,
                access=access,
                memory_bytes=memory_bytes,
                compute_percent=compute_percent,
            )
        )
    return Plan(claim.ref, tuple(grants))


def refuse_overbooking(claim: Claim, gpus: Mapping[str, Gpu]) -> None:
    """The 1.34 scheduler checks an `All` request apart from the claim's other requests."""
    by_device = defaultdict(list)
    for result in claim.results:
        if not result.admin_access:
            by_device[result.device].append(result)
    for device, results in by_device.items():
        for name, capacity in ((MEMORY, gpus[device].memory_bytes), (COMPUTE, FULL_COMPUTE_PERCENT)):
            if len(results) > 1 and sum(result.consumed.get(name, 0) for result in results) > capacity:
                raise ClaimError(
                    Reason.OVERBOOKED,
                    f"requests {', '.join(result.request for result in results)} together got more {name} "
                    f"than {device} has. Ask for less, or do not put `All` beside another request.",
                )


def _grant_id(claim_uid: str, position: int, result: Result) -> str:
    """Must never change: the kubelet keeps every CDI ID that it was given, across restarts and upgrades.

    A new allocation gives a new ID, since runtimes may still have the old one's content in their cache.
    """
    identity = f"{claim_uid} {position} {result.request} {result.device} {result.share_id or ''}"
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _refuse_config(claim: Claim) -> None:
    """There is nothing to configure, and a setting that is silently ignored would mislead its author."""
    for config in claim.configs:
        if config.parameters != {} and any(config.applies_to(result) for result in claim.results):
            raise ClaimError(
                Reason.BAD_CONFIG,
                f"{DRIVER_NAME} takes no opaque config, but got {json.dumps(config.parameters)[:200]}. "
                f"Remove it from the {'DeviceClass' if config.from_class else 'claim'}; "
                "a share is asked for with capacity.requests.",
            )


def _allocated_gpu(result: Result, gpus: Mapping[str, Gpu], node_name: str) -> Gpu:
    if result.device.startswith(PLACEHOLDER_PREFIX):
        raise ClaimError(
            Reason.PLACEHOLDER,
            f"request {result.request} got {result.device}, which is not a GPU. Use the DeviceClass "
            f"{DRIVER_NAME}, or add this selector to yours: device.attributes['{DRIVER_NAME}'].type == 'gpu'",
        )
    if result.pool != node_name or result.device not in gpus:
        raise ClaimError(
            Reason.UNKNOWN_DEVICE,
            f"request {result.request} got {result.device} of pool {result.pool}, but node {node_name} "
            "has no such working GPU. Create the pod and its claim again; if the GPU should be here, "
            "see the plugin's log.",
        )
    return gpus[result.device]


def _entitlement(result: Result, gpu: Gpu) -> tuple[Access, int | None, int | None]:
    if result.admin_access:
        return Access.ADMIN, None, None
    if not result.on_shareable_device:
        return Access.WHOLE, None, None
    memory, compute, slots = (result.consumed.get(name, 0) for name in (MEMORY, COMPUTE, SLOTS))
    memory_bytes, compute_percent = int(memory), int(compute)
    is_percentage = compute == compute_percent and 0 <= compute_percent <= FULL_COMPUTE_PERCENT
    if memory_bytes <= 0 or slots <= 0 or not is_percentage:
        raise ClaimError(
            Reason.BAD_SHARE,
            f"request {result.request} got memory {memory}, slots {slots} and compute "
            f"{compute}. A share needs some memory, a slot, and compute from 0 to 100: ask for, "
            "say, `memory: 4Gi` and leave slots out. Only admin access may ask for nothing.",
        )
    if memory_bytes >= gpu.memory_bytes and compute_percent in (0, FULL_COMPUTE_PERCENT):
        return Access.WHOLE, None, None
    return Access.SHARE, min(memory_bytes, gpu.memory_bytes), compute_percent or None
