"""What a node has: its GPUs, their faults, and the parts of the NVIDIA driver that containers need."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_gpu_driver.model.devices import DeviceNode, Gpu

# Fixed by the kernel module for /dev/nvidiaN and /dev/nvidiactl; other nodes' majors are dynamic.
NVIDIA_MAJOR = 195


@dataclass(frozen=True)
class HostFile:
    host_path: str
    """As the container runtime sees it, with no links left in it."""
    name: str
    """What programs look for: a library's SONAME, or a command."""


@dataclass(frozen=True)
class DriverFiles:
    control_nodes: tuple[DeviceNode, ...] = ()
    libraries: tuple[HostFile, ...] = ()
    programs: tuple[HostFile, ...] = ()


@dataclass(frozen=True)
class Fault:
    reason: str
    """Fit for a taint's value and a metric's label."""
    message: str


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    files: DriverFiles = field(default_factory=DriverFiles)
    problem: str | None = None
    """Why some or all of the node's GPUs are missing here. None on a node that simply has none."""
    faults: Mapping[str, Fault] = field(default_factory=dict)
    """By UUID."""
