"""Writes a file so that readers see its old content or its new, never a part."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class File(NamedTuple):
    path: Path
    content: bytes
    mode: int
    sync: bool = False
    changes_in_use: bool = False
    """Then `content` is only what it starts with."""


def draft_of(path: Path) -> Path:
    """Runtimes ignore files with this ending, and notice a rename only within their directory."""
    return path.with_name(f"{path.name}.tmp")


def write(file: File) -> None:
    write_draft(file).replace(file.path)


def restore(file: File) -> bool:
    """True if it had to be written. A file that is right keeps its inode, and so its mounts."""
    with suppress(FileNotFoundError):
        if file.path.stat().st_size if file.changes_in_use else file.path.read_bytes() == file.content:
            return False
    write(file)
    return True


def write_draft(file: File) -> Path:
    draft = draft_of(file.path)
    write_in_place(file._replace(path=draft))
    return draft


def write_in_place(file: File) -> None:
    """Only where nothing reads it yet.

    With bare descriptors: each system call hands the interpreter to another thread, which slows a burst.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        descriptor = os.open(file.path, flags, 0o600)
    except FileNotFoundError:
        file.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(file.path, flags, 0o600)
    try:
        written = 0
        if file.mode != 0o600:
            os.fchmod(descriptor, file.mode)
        while written < len(file.content):
            written += os.write(descriptor, file.content[written:])
        if file.sync:
            os.fsync(descriptor)
    except OSError:
        file.path.unlink()
        raise
    finally:
        os.close(descriptor)


def names_in(directory: Path) -> set[str]:
    try:
        return set(os.listdir(directory))  # noqa: PTH208 (several times faster, and run for every claim)
    except (FileNotFoundError, NotADirectoryError):
        return set()
