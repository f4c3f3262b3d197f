"""A grant is what one allocation result entitles a container to. Its forms here are public."""

import enum
from dataclasses import dataclass

from dra_gpu_driver.model.claims import ClaimRef

_GRANT_FILE_VERSION = 1


class Access(enum.StrEnum):
    SHARE = "share"
    WHOLE = "whole"
    ADMIN = "admin"


@dataclass(frozen=True)
class Grant:
    id: str
    """Unique on the node, so that any grants can meet in one container without hiding each other."""
    request: str
    device: str
    share_id: str | None
    gpu_uuid: str
    access: Access
    memory_bytes: int | None
    """None is unlimited, as for `compute_percent`. Neither is ever 0."""
    compute_percent: int | None

    def env(self) -> list[str]:
        return [f"GPU_GRANT_{self.id.upper()}_{key.upper()}={value}" for key, value in self._limits().items()]

    def file_content(self, claim: ClaimRef) -> bytes:
        fields = {
            "version": _GRANT_FILE_VERSION,
            **self._limits(),
            "access": self.access,
            "claim": claim,
            "request": self.request,
        }
        return "".join(f"{key}={value}\n" for key, value in fields.items()).encode()

    def _limits(self) -> dict[str, object]:
        limits = {"memory_bytes": self.memory_bytes, "compute_percent": self.compute_percent}
        return {"uuid": self.gpu_uuid} | {
            key: "unlimited" if limit is None else limit for key, limit in limits.items()
        }


@dataclass(frozen=True)
class Plan:
    """All that a prepared claim is entitled to. It holds nothing that a reboot can change."""

    claim: ClaimRef
    grants: tuple[Grant, ...]

    @property
    def grant_ids(self) -> list[str]:
        return [grant.id for grant in self.grants]
