"""What /proc tells of a process, and nothing that the process could make up."""

import os
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Source(NamedTuple):
    """A path as mount tables show it: a file system, and the way from that file system's own root."""

    device: str
    path: PurePosixPath


def source_of(path: Path) -> Source:
    path = path.resolve()
    mounts = _mounts(Path("/proc/self/mountinfo").read_bytes().split(b"\n"))
    above = [(point, source) for point, source in mounts if path.is_relative_to(point)]
    point, source = max(reversed(above), key=lambda mount: len(mount[0].parts))
    return Source(source.device, source.path / path.relative_to(point))


class Process:
    """Stays the same process even if its PID is given to another. Raises OSError once it has ended."""

    def __init__(self, directory_fd: int) -> None:
        self._directory_fd = directory_fd

    def mounted_from(self, directory: Source) -> set[PurePosixPath]:
        """What it has mounted from below `directory`. Only the runtime could have given it that."""
        # A node has thousands of mounts, and only a few lines are worth parsing.
        name = os.fsencode(directory.path.name)
        lines = (line for line in self._read("mountinfo").split(b"\n") if name in line)
        return {
            source.path.relative_to(directory.path)
            for _, source in _mounts(lines, directory.device)
            if source.path.is_relative_to(directory.path)
        }

    def mount_namespace(self) -> str | None:
        try:
            return os.readlink("ns/mnt", dir_fd=self._directory_fd)
        except OSError:  # unlike the mounts themselves, it is only for the process's owner
            return None

    def cgroup(self) -> PurePosixPath | None:
        """Its cgroup v2, from the hierarchy's root. None if it has none of its own that we can see."""
        found = re.search(rb"^0::/(.+)$", self._read("cgroup"), re.MULTILINE)
        path = PurePosixPath(os.fsdecode(found[1])) if found else None
        return path if path and ".." not in path.parts and not path.is_absolute() else None

    def uses_cuda(self) -> bool:
        return b"/libcuda.so" in self._read("maps")

    def kill(self) -> None:
        signal.pidfd_send_signal(self._directory_fd, signal.SIGKILL)

    def _read(self, name: str) -> bytes:
        with os.fdopen(os.open(name, os.O_RDONLY, dir_fd=self._directory_fd), "rb") as file:
            return file.read()


@contextmanager
def opened(procfs_root: Path, pid: int) -> Iterator[Process]:
    directory_fd = os.open(procfs_root / str(pid), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield Process(directory_fd)
    finally:
        os.close(directory_fd)


def mounted_anywhere(procfs_root: Path, directory: Source) -> set[PurePosixPath]:
    """What any process has mounted from below `directory`."""
    found, namespaces = set(), set()
    for entry in procfs_root.glob("[0-9]*"):
        with suppress(OSError), opened(procfs_root, int(entry.name)) as process:
            if (namespace := process.mount_namespace()) not in namespaces:
                found |= process.mounted_from(directory)
                namespaces.add(namespace or entry)
    return found


def _mounts(lines: Iterable[bytes], only_device: str | None = None) -> Iterator[tuple[PurePosixPath, Source]]:
    for line in filter(None, lines):
        _, _, device, root, point, _ = line.split(b" ", 5)
        if only_device in (None, device.decode()):
            # A file that was replaced since it was mounted is still the same grant.
            yield _unescape(point), Source(device.decode(), _unescape(root.removesuffix(b"//deleted")))


def _unescape(field: bytes) -> PurePosixPath:
    return PurePosixPath(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field)))
