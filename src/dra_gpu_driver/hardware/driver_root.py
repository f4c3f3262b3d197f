"""Finds the NVIDIA driver's libraries, programs and device nodes."""

import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from dra_gpu_driver.model.devices import DeviceNode
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.inventory import NVIDIA_MAJOR, DriverFiles, HostFile

_TRIPLET = f"{platform.machine()}-linux-gnu"
_LIBRARY_DIRS = (
    *("usr/lib64", f"usr/lib/{_TRIPLET}", "lib64", f"lib/{_TRIPLET}"),
    *("usr/local/glibc/usr/lib", "usr/local/glibc/lib", "usr/lib"),
)
_PROGRAM_DIRS = ("usr/bin", "bin", "usr/local/bin", "usr/sbin")
# Compute, its compilers, and video. Graphics would also need ICD files and DRM nodes.
_LIBRARY_STEMS = (
    *("libcuda", "libnvidia-ml", "libcudadebugger", "libnvidia-opencl"),
    *("libnvidia-ptxjitcompiler", "libnvidia-nvvm", "libnvidia-gpucomp", "libnvidia-tileiras"),
    *("libnvidia-cfg", "libnvidia-nscq", "libnvidia-allocator"),
    *("libnvidia-pkcs11", "libnvidia-pkcs11-openssl3"),
    *("libnvcuvid", "libnvidia-encode", "libnvidia-opticalflow"),
)
_LIBRARIES_WITHOUT_DRIVER_VERSION = ("libnvidia-nvvm70.so.4",)
_NVIDIACTL = DeviceNode("/dev/nvidiactl", NVIDIA_MAJOR, 255)
_MAX_LINKS = 40


class DriverRoot:
    """The tree that the driver is installed in. `path` is the host's; the host's / is at `host_root`."""

    def __init__(self, path: Path, host_root: Path) -> None:
        self.path = resolve_inside(host_root, path)
        self._host_root = host_root
        self._local = host_root / self.path.relative_to("/")

    def nvml_library(self) -> Path | None:
        """Where this process can load NVML from; None on a node with no driver."""
        found = self._find_nvml()
        return self._local / found if found else None

    def files(self, driver_version: str) -> DriverFiles:
        libraries = tuple(self._libraries(driver_version))
        for required in ("libcuda.so.1", "libnvidia-ml.so.1"):
            if required not in (library.name for library in libraries):
                raise DriverError(
                    f"{self.path} has no {required} of the running driver, {driver_version}. "
                    "Install the driver's compute libraries, or reboot if the driver was upgraded."
                )
        smi = self._find("nvidia-smi", _PROGRAM_DIRS)
        programs = (HostFile(str(self.path / smi), "nvidia-smi"),) if smi else ()
        return DriverFiles(tuple(self._control_nodes()), libraries, programs)

    def still_has(self, files: DriverFiles) -> bool:
        try:
            nodes = tuple(self._control_nodes())
        except DriverError:
            return False
        paths = (self._host_root / file.host_path.lstrip("/") for file in (*files.libraries, *files.programs))
        return nodes == files.control_nodes and all(path.exists() for path in paths)

    def mig_nodes(self) -> dict[str, DeviceNode]:
        """By the kernel module's names for them, such as `monitor` and `gpu0/gi1/ci0/access`."""
        # A driver that runs in a container has a proc/ of its own.
        for proc in (self._local / "proc", self._host_root / "proc"):
            table = proc / "driver/nvidia-caps/mig-minors"
            if table.exists() and (
                major := re.search(r"(\d+) nvidia-caps\n", (proc / "devices").read_text())
            ):
                return {
                    name: DeviceNode(f"/dev/nvidia-caps/nvidia-cap{minor}", int(major[1]), int(minor))
                    for name, minor in map(str.split, table.read_text().splitlines())
                }
        return {}

    def _find_nvml(self) -> Path | None:
        return self._find("libnvidia-ml.so.1", _LIBRARY_DIRS)

    def _find(self, name: str, directories: Iterable[str]) -> Path | None:
        for directory in directories:
            relative = resolve_inside(self._local, Path(directory, name)).relative_to("/")
            if (self._local / relative).is_file():
                return relative
        return None

    def _libraries(self, driver_version: str) -> Iterator[HostFile]:
        # Debian keeps most libraries in a directory of their own, which NVML's link leads to.
        nvml = self._find_nvml()
        directories = (str(nvml.parent), *_LIBRARY_DIRS) if nvml else _LIBRARY_DIRS
        names = [f"{stem}.so.{driver_version}" for stem in _LIBRARY_STEMS]
        for name in (*names, *_LIBRARIES_WITHOUT_DRIVER_VERSION):
            found = self._find(name, directories)
            if found and (soname := _soname_if_64_bit(self._local / found)):
                yield HostFile(str(self.path / found), soname)

    def _control_nodes(self) -> Iterator[DeviceNode]:
        yield _NVIDIACTL
        for name in ("nvidia-uvm", "nvidia-uvm-tools"):
            # A driver that runs in a container has a dev/ of its own.
            candidates = (self._local / "dev" / name, self._host_root / "dev" / name)
            node = next((path for path in candidates if path.is_char_device()), None)
            if node:
                number = node.stat().st_rdev
                yield DeviceNode(f"/dev/{name}", os.major(number), os.minor(number))
            elif name == "nvidia-uvm":
                raise DriverError(
                    "/dev/nvidia-uvm is missing, and CUDA cannot start without it. "
                    "Run `nvidia-modprobe -u -c=0` on the node, now and at every boot."
                )


def _soname_if_64_bit(library: Path) -> str | None:
    try:
        with library.open("rb") as file:
            elf = ELFFile(file)
            if elf.elfclass != 64:
                return None
            segments = (segment for segment in elf.iter_segments() if isinstance(segment, DynamicSegment))
            tags = (tag for segment in segments for tag in segment.iter_tags("DT_SONAME"))
            return next((tag.soname for tag in tags), library.name)  # type: ignore[attr-defined]
    except ELFError as error:
        raise DriverError(f"{library} is damaged: {error}. Install the driver again.") from error


def on_host(host_root: Path, path: Path) -> Path:
    """Where this process finds what the host has at `path`."""
    return host_root / resolve_inside(host_root, path).relative_to("/")


def resolve_inside(root: Path, path: Path) -> Path:
    """Follow links as a process would whose / is `root`: absolute targets must not lead out of it."""
    resolved = Path("/")
    pending = list(reversed(path.parts))
    links = 0
    while pending:
        part = pending.pop()
        step = resolved.parent if part == ".." else resolved / part
        local = root / step.relative_to("/")
        if step.name and links < _MAX_LINKS and local.is_symlink():
            links += 1
            pending += reversed(local.readlink().parts)
        else:
            resolved = step
    return resolved
