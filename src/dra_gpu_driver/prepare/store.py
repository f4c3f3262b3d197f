"""A prepared claim's files. Each claim has its own, so no claim's cost or damage reaches another."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dra_gpu_driver.built import BUILT
from dra_gpu_driver.limiter import layout
from dra_gpu_driver.model.errors import ClaimError
from dra_gpu_driver.model.grants import Access, Plan
from dra_gpu_driver.model.quantity import MIB
from dra_gpu_driver.prepare.cdi import ledger_file_name, spec_file_name
from dra_gpu_driver.prepare.record import DamagedRecordError, decode_record, encode_record

log = logging.getLogger(__name__)

_RECORD = "record.json"


class _File(NamedTuple):
    path: Path
    content: bytes
    mode: int
    sync: bool = False


class ClaimStore:
    """Callers must hold the claim's lock, and must have checked its UID."""

    def __init__(self, claims_dir: Path, limiter_dir: Path, cdi_dir: Path) -> None:
        self._claims_dir = claims_dir
        self.limiter_dir = limiter_dir
        self._cdi_dir = cdi_dir
        self._plans: dict[str, Plan] = {}

    def open(self) -> None:
        """Once, before any claim is worked on. Running containers keep the limiter that they have mounted."""
        for file in (
            _File(self.limiter_dir / layout.LIBRARY, (BUILT / layout.LIBRARY).read_bytes(), 0o555, sync=True),
            _File(self.limiter_dir / layout.PRELOAD_LIST, layout.PRELOAD_CONTENT, 0o444, sync=True),
        ):
            if not _is_written(file):
                _write(file)
        for record in self._claims_dir.glob(f"*/{_RECORD}"):
            try:
                if plan := self.load(record.parent.name):
                    self._plans[plan.claim.uid] = plan
            except (ClaimError, OSError) as error:
                log.error("cannot read %s: %s", record, error)

    def directory(self, uid: str) -> Path:
        return self._claims_dir / uid

    def plans(self) -> list[Plan]:
        """Of all prepared claims. Needs no lock."""
        return list(self._plans.values())

    def shrink_ledgers(self) -> None:
        """Tenants can write to them, and must not fill the node's disk that way. Needs no lock."""
        size = len(layout.EMPTY_LEDGER)
        for plan in self.plans():
            for ledger in self._ledgers(plan):
                with suppress(OSError):
                    status = ledger.stat()
                    if status.st_size > size or status.st_blocks * 512 > MIB:
                        os.truncate(ledger, size)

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

    def create(self, plan: Plan, spec: bytes) -> None:
        """Leaves nothing behind if it fails."""
        try:
            for file in self._files(plan, spec):
                _write(file)
        except OSError:
            with suppress(OSError):
                self.remove(plan.claim.uid)
            raise
        self._plans[plan.claim.uid] = plan

    def restore(self, plan: Plan, spec: bytes) -> None:
        """Write only what is lost or outdated: a file that is right keeps its inode, and so its mounts."""
        ledgers = self._ledgers(plan)
        for file in self._files(plan, spec):
            if not (file.path.exists() if file.path in ledgers else _is_written(file)):
                _write(file)
        self._plans[plan.claim.uid] = plan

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
        self._plans.pop(uid, None)

    def _files(self, plan: Plan, spec: bytes) -> Iterator[_File]:
        """The spec comes last, so that a runtime never finds one whose mounts are missing.

        Only the record is synced: after a power loss the kubelet prepares again, which restores the rest.
        """
        directory = self.directory(plan.claim.uid)
        yield _File(directory / _RECORD, encode_record(plan), 0o600, sync=True)
        for grant in plan.grants:
            yield _File(directory / grant.id, grant.file_content(plan.claim), 0o444)
        for ledger in self._ledgers(plan):
            yield _File(ledger, layout.EMPTY_LEDGER, 0o666)
        yield _File(self._cdi_dir / spec_file_name(plan.claim.uid), spec, 0o644)

    def _ledgers(self, plan: Plan) -> list[Path]:
        shares = (grant for grant in plan.grants if grant.access is Access.SHARE)
        return [self.directory(plan.claim.uid) / ledger_file_name(grant) for grant in shares]


def _draft(path: Path) -> Path:
    """Runtimes ignore files with this ending, and notice a rename only within their directory."""
    return path.with_name(f"{path.name}.tmp")


def _is_written(file: _File) -> bool:
    try:
        return file.path.read_bytes() == file.content
    except FileNotFoundError:
        return False


def _write(file: _File) -> None:
    """Readers see the old content or the new, never a part.

    With bare descriptors: each system call hands the interpreter to another thread, which slows a burst.
    """
    draft, flags = _draft(file.path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        descriptor = os.open(draft, flags, 0o600)
    except FileNotFoundError:
        draft.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(draft, flags, 0o600)
    try:
        written = 0
        while written < len(file.content):
            written += os.write(descriptor, file.content[written:])
        os.fchmod(descriptor, file.mode)
        if file.sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
    draft.replace(file.path)
