"""Plan → CDI spec, with no hook and no need for the NVIDIA container toolkit."""

import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2

from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.devices import DRIVER_NAME
from dra_gpu_driver.model.inventory import NVIDIA_MAJOR, DeviceNode, DriverFiles, Inventory
from dra_gpu_driver.prepare.grants import CONTAINER_GRANT_DIR, Grant, Plan

_KIND = f"{DRIVER_NAME}/claim"
# No hook refreshes the loader's cache, so libraries go where it looks by itself: Red Hat's and Debian's.
_LIBRARY_DIRS = ("/usr/lib64", f"/usr/lib/{platform.machine()}-linux-gnu")
# Programs that compile code at run time link against these.
_LINKER_NAMES = {"libcuda.so.1": "libcuda.so", "libnvidia-ml.so.1": "libnvidia-ml.so"}


class _CdiDevice(NamedTuple):
    name: str
    env: list[str]
    node: Json
    grant_mount: Json


def cdi_device_id(plan: Plan, grant: Grant) -> str:
    return f"{_KIND}={_device_name(plan, grant)}"


def spec_file_name(claim_uid: str) -> str:
    return f"{DRIVER_NAME}-claim_{claim_uid}.json"


class SpecRenderer:
    def __init__(self, inventory: Inventory) -> None:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
        )
        templates.policies["json.dumps_kwargs"] = {}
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
                _mount(f"{grant_dir}/{grant.id}", f"{CONTAINER_GRANT_DIR}/{grant.id}"),
            )
            for grant in plan.grants
        ]
        return self._claim_template.render(
            kind=_KIND, devices=devices, driver_edits=self._driver_edits
        ).encode()


def _device_name(plan: Plan, grant: Grant) -> str:
    return f"{plan.claim.uid}-{grant.id}"


def _driver_mounts(files: DriverFiles) -> Iterator[Json]:
    for library in files.libraries:
        for directory in _LIBRARY_DIRS:
            for name in filter(None, (library.name, _LINKER_NAMES.get(library.name))):
                yield _mount(library.host_path, f"{directory}/{name}")
    for program in files.programs:
        yield _mount(program.host_path, f"/usr/bin/{program.name}")


def _mount(host_path: str, container_path: str) -> Json:
    return {
        "hostPath": host_path,
        "containerPath": container_path,
        "options": ["ro", "nosuid", "nodev", "bind"],
    }


def _node(node: DeviceNode) -> Json:
    # Given in full, so that the runtime needs no such node on the host, and any user can open it.
    return {"path": node.path, "type": "c", "major": node.major, "minor": node.minor, "fileMode": 0o666}
