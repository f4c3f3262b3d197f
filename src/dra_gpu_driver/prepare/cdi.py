"""Plan → CDI spec, with no hook and no need for the NVIDIA container toolkit."""

import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from dra_gpu_driver.limiter import layout
from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.devices import DRIVER_NAME
from dra_gpu_driver.model.grants import Access, Grant, Plan
from dra_gpu_driver.model.inventory import NVIDIA_MAJOR, DeviceNode, DriverFiles, Inventory

_KIND = f"{DRIVER_NAME}/claim"
# No hook refreshes the loader's cache, so libraries go where it looks by itself: Red Hat's and Debian's.
_LIBRARY_DIRS = ("/usr/lib64", f"/usr/lib/{platform.machine()}-linux-gnu")
# Programs that compile code at run time link against these.
_LINKER_NAMES = {"libcuda.so.1": "libcuda.so", "libnvidia-ml.so.1": "libnvidia-ml.so"}


class _CdiDevice(NamedTuple):
    name: str
    env: list[str]
    node: Json
    mounts: list[Json]


def cdi_device_id(plan: Plan, grant: Grant) -> str:
    return f"{_KIND}={_device_name(plan, grant)}"


def spec_file_name(claim_uid: str) -> str:
    return f"{DRIVER_NAME}-claim_{claim_uid}.json"


def ledger_file_name(grant: Grant) -> str:
    return f"{grant.id}.ledger"


class SpecRenderer:
    def __init__(self, inventory: Inventory, limiter_dir: Path) -> None:
        self._limiter_dir = limiter_dir
        templates = _templates()
        self._claim_template = templates.get_template("claim.json.j2")
        self._driver_edits = templates.get_template("driver_edits.json.j2").render(
            library_dirs=_LIBRARY_DIRS,
            control_nodes=[_node(node) for node in inventory.files.control_nodes],
            mounts=list(_driver_mounts(inventory.files)),
        )
        self._gpu_nodes = {
            gpu.uuid: _node(DeviceNode(f"/dev/nvidia{gpu.minor}", NVIDIA_MAJOR, gpu.minor))
            for gpu in inventory.gpus
        }

    def render(self, plan: Plan, grant_dir: Path) -> bytes:
        """`grant_dir` is where the host has the claim's grant files, each named by its ID."""
        devices = [
            _CdiDevice(
                _device_name(plan, grant),
                grant.env(),
                self._gpu_nodes[grant.gpu_uuid],
                list(self._grant_mounts(grant, grant_dir)),
            )
            for grant in plan.grants
        ]
        return self._claim_template.render(
            kind=_KIND, devices=devices, driver_edits=self._driver_edits
        ).encode()

    def _grant_mounts(self, grant: Grant, grant_dir: Path) -> Iterator[Json]:
        """Only shares bring the limiter, and no other grant has these paths, so none can displace it."""
        inside = layout.CONTAINER_DIR
        yield _mount(f"{grant_dir}/{grant.id}", f"{inside}/{layout.GRANTS}/{grant.id}")
        if grant.access is Access.SHARE:
            ledger = f"{grant_dir}/{ledger_file_name(grant)}"
            yield _mount(ledger, f"{inside}/{layout.LEDGERS}/{grant.id}", "rw", "noexec")
            # Where the kubelet's disk is noexec, the loader would only warn, and go on without the limiter.
            yield _mount(f"{self._limiter_dir}/{layout.LIBRARY}", f"{inside}/{layout.LIBRARY}", "ro", "exec")
            yield _mount(f"{self._limiter_dir}/{layout.PRELOAD_LIST}", f"/etc/{layout.PRELOAD_LIST}")


@cache
def _templates() -> jinja2.Environment:
    """One for all inventories, so that each template is compiled once."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {}
    return templates


def _device_name(plan: Plan, grant: Grant) -> str:
    return f"{plan.claim.uid}-{grant.id}"


def _driver_mounts(files: DriverFiles) -> Iterator[Json]:
    for library in files.libraries:
        for directory in _LIBRARY_DIRS:
            for name in filter(None, (library.name, _LINKER_NAMES.get(library.name))):
                yield _mount(library.host_path, f"{directory}/{name}")
    for program in files.programs:
        yield _mount(program.host_path, f"/usr/bin/{program.name}")


def _mount(host_path: str, container_path: str, access: str = "ro", *options: str) -> Json:
    all_options = [access, *options, "nosuid", "nodev", "bind"]
    return {"hostPath": host_path, "containerPath": container_path, "options": all_options}


def _node(node: DeviceNode) -> Json:
    # Given in full, so that the runtime needs no such node on the host, and any user can open it.
    return {"path": node.path, "type": "c", "major": node.major, "minor": node.minor, "fileMode": 0o666}
