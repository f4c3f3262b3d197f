"""A prepared claim's files. Each claim has its own, so no claim's cost or damage reaches another."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from dra_gpu_driver.prepare.cdi import spec_file_name
from dra_gpu_driver.prepare.grants import Plan
from dra_gpu_driver.prepare.record import DamagedRecordError, decode_record, encode_record

log = logging.getLogger(__name__)

_RECORD = "record.json"


class ClaimStore:
    """Callers must hold the claim's lock, and must have checked its UID."""

    def __init__(self, claims_dir: Path, cdi_dir: Path) -> None:
        self._claims_dir = claims_dir
        self._cdi_dir = cdi_dir

    def directory(self, uid: str) -> Path:
        return self._claims_dir / uid

    def count(self) -> int:
        return sum(1 for _ in self._claims_dir.glob(f"*/{_RECORD}"))

    def load(self, uid: str) -> Plan | None:
        path = self.directory(uid) / _RECORD
        try:
            return decode_record(path.read_bytes())
        except FileNotFoundError:
            return None
        except DamagedRecordError as error:
            aside = path.replace(path.with_suffix(".damaged"))
            log.error("set aside the damaged record %s (%s); it is rebuilt from the claim", aside, error)
            return None

    def save(self, plan: Plan, spec: bytes) -> None:
        """Make the files say what the plan says, writing only those that differ.

        The spec comes last, so that a runtime never finds one whose mounts are missing. Only the record is
        synced: after a power loss the kubelet prepares again, which restores the rest.
        """
        directory = self.directory(plan.claim.uid)
        _ensure(directory / _RECORD, encode_record(plan), 0o600, sync=True)
        for grant in plan.grants:
            _ensure(directory / grant.id, grant.file_content(plan.claim), 0o444)
        _ensure(self._cdi_dir / spec_file_name(plan.claim.uid), spec, 0o644)

    def remove(self, uid: str) -> None:
        spec = self._cdi_dir / spec_file_name(uid)
        for path in (spec, _draft(spec)):
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
        directory = self.directory(uid)
        with suppress(FileNotFoundError):
            for path in directory.iterdir():
                path.unlink()
            directory.rmdir()


def _draft(path: Path) -> Path:
    """Runtimes ignore files with this ending, and notice a rename only within their directory."""
    return path.with_name(f"{path.name}.tmp")


def _ensure(path: Path, content: bytes, mode: int, *, sync: bool = False) -> None:
    """Readers see the old content or the new, never a part. An equal file keeps its inode, and its mounts."""
    try:
        if path.read_bytes() == content:
            return
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(path)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), mode)
        if sync:
            os.fsync(file.fileno())
    draft.replace(path)
