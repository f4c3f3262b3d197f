"""The options that say where things are on a node."""

from typing import Any

from dra_gpu_driver.cli.cpu_pools import CpuPools
from dra_gpu_driver.cli.options import Command, absolute_path, all_of, option

_PATH: dict[str, Any] = {"type": absolute_path, "metavar": "DIR"}


def node_path_options(command: Command) -> Command:
    return all_of(
        option("--kubelet-dir", default="/var/lib/kubelet", help="The kubelet's root directory.", **_PATH),
        option(
            "--cdi-dir", default="/var/run/cdi", help="Where the container runtime reads CDI specs.", **_PATH
        ),
        option(
            "--driver-root",
            help="Where the NVIDIA driver is on the host. Else /, the GPU Operator's place, or GKE's.",
            **_PATH,
        ),
        option(
            "--host-root", default="/", help="Where this process sees the host's root directory.", **_PATH
        ),
        option("--sysfs-root", default="/sys", help="Where this process sees sysfs.", **_PATH),
    )(command)


def cpu_pool_options(command: Command) -> Command:
    return all_of(
        option(
            "--cpu-pools",
            default="",
            type=CpuPools(),
            help="A list like [{name: dataplane, mode: exclusive, cpus: 4-11}].",
        ),
        option(
            "--nri-socket",
            default="/var/run/nri/nri.sock",
            type=absolute_path,
            metavar="FILE",
            help="The runtime's, for CPU pools.",
        ),
    )(command)
