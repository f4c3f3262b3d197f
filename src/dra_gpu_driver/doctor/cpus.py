"""What CPU pools need of a node, checked with no plugin to ask."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dra_gpu_driver.doctor.findings import Finding, Level
from dra_gpu_driver.hardware.driver_root import on_host
from dra_gpu_driver.kubelet.sockets import is_served

STATIC_POLICY_FIX = "Set cpuManagerPolicy: none, delete its cpu_manager_state, and restart it."
NRI_FIX = (
    'For containerd 1.7, set disable = false under [plugins."io.containerd.nri.v1.nri"], and restart it.'
)


def check_pinning(host_root: Path, kubelet_dir: Path, nri_socket: Path) -> Iterator[Finding]:
    """`kubelet_dir` and `nri_socket` are as the host sees them."""
    try:
        yield _check_nri(host_root, nri_socket)
        if has_static_policy(host_root, kubelet_dir):
            text = "The kubelet's static CPU policy is on, and would move containers back."
            yield Finding("cpu pools", Level.ERROR, text, STATIC_POLICY_FIX)
    except PermissionError as error:
        text = f"They are not checked in full: {error}."
        yield Finding("cpu pools", Level.SKIPPED, text, "Run this as root on the node.")


def has_static_policy(host_root: Path, kubelet_dir: Path) -> bool:
    with suppress(FileNotFoundError, ValueError):
        state = json.loads(on_host(host_root, kubelet_dir / "cpu_manager_state").read_bytes())
        return bool(state.get("policyName") == "static")
    return False


def _check_nri(host_root: Path, nri_socket: Path) -> Finding:
    if is_served(on_host(host_root, nri_socket)):
        return Finding("cpu pools", Level.OK, f"NRI listens at {nri_socket}.")
    text = f"NRI does not answer at {nri_socket}, so no container can be pinned."
    return Finding("cpu pools", Level.ERROR, text, NRI_FIX)
