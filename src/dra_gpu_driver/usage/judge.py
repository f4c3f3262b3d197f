"""Decides when a process must end because its share is over its limit."""

from collections.abc import Mapping, Sequence

from dra_gpu_driver.model.grants import Access, Grant
from dra_gpu_driver.model.processes import GpuProcess
from dra_gpu_driver.model.quantity import MIB
from dra_gpu_driver.usage.live import Overuse

_TOLERATED_FRACTION = 0.05
_TOLERATED_BYTES = 256 * MIB
_GRACE_SECONDS = 30


class Judge:
    def __init__(self, gpu_memory_bytes: Mapping[str, int]) -> None:
        self.gpu_memory_bytes = gpu_memory_bytes
        self._far_over_since: dict[frozenset[str], float] = {}

    def to_end(
        self, overuses: Sequence[Overuse], grants: Mapping[str, Grant], now: float
    ) -> list[tuple[Overuse, GpuProcess]]:
        """Must be given every round's overuses. At most one process on each GPU: its end may be enough."""
        far_over = [each for each in overuses if _is_far_over(each)]
        self._far_over_since = {
            each.grant_ids: self._far_over_since.get(each.grant_ids, now) for each in far_over
        }
        worst = {}
        for overuse in sorted(far_over, key=lambda each: each.excess_bytes):
            overdue = now - self._far_over_since[overuse.grant_ids] >= _GRACE_SECONDS
            if overdue and self._takes_from_others(overuse, overuses, grants):
                worst[overuse.gpu_uuid] = overuse, max(overuse.processes, key=lambda each: each.memory_bytes)
        return list(worst.values())

    def _takes_from_others(
        self, overuse: Overuse, overuses: Sequence[Overuse], grants: Mapping[str, Grant]
    ) -> bool:
        """Memory that nobody has booked is no one's loss."""
        shares = [g for g in grants.values() if g.gpu_uuid == overuse.gpu_uuid and g.access is Access.SHARE]
        unbooked = self.gpu_memory_bytes[overuse.gpu_uuid] - sum(share.memory_bytes or 0 for share in shares)
        here = [each for each in overuses if each.gpu_uuid == overuse.gpu_uuid]
        outermost = [each for each in here if not any(each.grant_ids < other.grant_ids for other in here)]
        has_neighbour = any(share.id not in overuse.grant_ids for share in shares)
        return has_neighbour and sum(each.excess_bytes for each in outermost) > unbooked


def _is_far_over(overuse: Overuse) -> bool:
    return overuse.excess_bytes > max(_TOLERATED_FRACTION * overuse.limit_bytes, _TOLERATED_BYTES)
