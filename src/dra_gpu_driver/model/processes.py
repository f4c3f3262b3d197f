"""A process on a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    gpu_uuid: str
    memory_bytes: int
    busy_percent: float
    grant_ids: frozenset[str] = frozenset()
    """Its container's grants on this GPU. Empty unless that is certain."""
