"""The lab reaches no registry, so it builds its two images from what this machine has."""

import hashlib
import io
import json
import platform
import re
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from dra_gpu_driver.built import BUILT
from dra_gpu_driver.lab.commands import capture
from dra_gpu_driver.lab.places import import_paths, python_paths

# Under the names that the examples and the chart use, so that those run unchanged.
BASE_IMAGE = "ubuntu:24.04"
_PLUGIN_IMAGE = f"localhost/dra-gpu-driver:{version('dra-gpu-driver')}"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_GLIBC_FOR_REAL_DRIVERS = ("libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")

Tree = Mapping[Path, bytes | Path]
"""An executable file's content, or a link's target, by path."""


def write_images(directory: Path, tools: Path) -> None:
    directory.mkdir()
    base = {"Env": ["PATH=/usr/bin:/bin"], "Cmd": ["sleep", "inf"]}
    _write_archive(directory / "base.tar", BASE_IMAGE, _busybox_with_glibc(tools), base)
    plugin = {
        "Env": ["PATH=/usr/bin:/bin", f"PYTHONPATH={':'.join(map(str, import_paths()))}"],
        "Entrypoint": [sys.executable, "-m", "dra_gpu_driver"],
    }
    _write_archive(directory / "plugin.tar", _PLUGIN_IMAGE, _links_to_this_python(), plugin)


def _busybox_with_glibc(tools: Path) -> Tree:
    busybox = tools / "debian/usr/bin/busybox"
    tree: dict[Path, bytes | Path] = {
        Path("/bin", applet): Path("busybox") for applet in capture([str(busybox), "--list"]).split()
    }
    tree[Path("/bin/busybox")] = busybox.read_bytes()
    tree[Path("/bin/gpu-alloc")] = (BUILT / "simulator/gpu-alloc").read_bytes()
    # ldd fails on a static busybox, which needs nothing.
    programs = [busybox, BUILT / "simulator/libcuda.so.1"]
    needs = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    libraries = list(map(Path, re.findall(r"(/\S+) \(0x", needs)))
    beside = {library.with_name(name) for library in libraries for name in _GLIBC_FOR_REAL_DRIVERS}
    return tree | {each: each.read_bytes() for each in sorted({*libraries, *filter(Path.exists, beside)})}


def _links_to_this_python() -> Tree:
    """The chart mounts the node's / at /host, so links are all that it takes to run this very code."""
    system = map(Path, ("/bin", "/lib", "/lib64", "/usr", "/etc/alternatives", "/etc/ld.so.cache"))
    paths = [*system, *python_paths()]
    return {
        path: Path(f"/host{path}")
        for path in paths
        if path.exists() and not any(other in path.parents for other in paths)
    }


def _write_archive(path: Path, name: str, tree: Tree, settings: Mapping[str, object]) -> None:
    layer = _tar(tree)
    config = {
        "architecture": _ARCHITECTURES[platform.machine()],
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    files = {"layer.tar": layer, "config.json": json.dumps(config).encode()}
    files["manifest.json"] = json.dumps(manifest).encode()
    path.write_bytes(_tar({Path("/", file): content for file, content in files.items()}))


def _tar(tree: Tree) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in tree.items():
            entry = tarfile.TarInfo(str(path.relative_to("/")))
            entry.mode = 0o755
            if isinstance(content, Path):
                entry.type, entry.linkname = tarfile.SYMTYPE, str(content)
                archive.addfile(entry)
            else:
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
