"""The prepared claims in memory, so that a prepare need not read any other claim's files."""

import threading
from collections import defaultdict
from typing import Generic

from dra_gpu_driver.model.claims import ClaimRef
from dra_gpu_driver.model.grants import G, Plan


class Bookings(Generic[G]):
    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self._plans: dict[str, Plan[G]] = {}
        self._by_device: dict[str, dict[str, tuple[ClaimRef, G]]] = defaultdict(dict)

    def plans(self) -> list[Plan[G]]:
        return list(self._plans.values())

    def get(self, uid: str) -> Plan[G] | None:
        return self._plans.get(uid)

    def on(self, device: str) -> list[tuple[ClaimRef, G]]:
        with self.mutex:
            return list(self._by_device.get(device, {}).values())

    def put(self, plan: Plan[G]) -> None:
        with self.mutex:
            old, self._plans[plan.claim.uid] = self.get(plan.claim.uid), plan
            self._unindex(old)
            for grant in plan.grants:
                self._by_device[grant.device][grant.id] = plan.claim, grant

    def drop(self, uid: str) -> None:
        with self.mutex:
            self._unindex(self._plans.pop(uid, None))

    def _unindex(self, plan: Plan[G] | None) -> None:
        for grant in plan.grants if plan else ():
            self._by_device[grant.device].pop(grant.id, None)
