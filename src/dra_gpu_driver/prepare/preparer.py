"""Prepares and unprepares one claim."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from dra_gpu_driver.kube.api import ApiError
from dra_gpu_driver.kube.claims import ClaimReader
from dra_gpu_driver.model.claims import ClaimRef, check_uid
from dra_gpu_driver.model.errors import ClaimError, Reason
from dra_gpu_driver.model.grants import Plan
from dra_gpu_driver.model.inventory import Inventory
from dra_gpu_driver.prepare.cdi import SpecRenderer
from dra_gpu_driver.prepare.completeness import refuse_partial_all
from dra_gpu_driver.prepare.planning import plan_claim, refuse_overbooking
from dra_gpu_driver.prepare.store import ClaimStore

log = logging.getLogger(__name__)


class Preparer:
    """Calls for one claim take turns; calls for different claims never wait for each other."""

    def __init__(self, reader: ClaimReader, store: ClaimStore, node_name: str, slots: int) -> None:
        self._reader = reader
        self._store = store
        self._node_name = node_name
        self._slots = slots
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._locks_guard = threading.Lock()
        self.use(Inventory())

    def use(self, inventory: Inventory) -> None:
        # One assignment, so that a call in progress never mixes two inventories.
        self._hardware = (
            inventory,
            {gpu.device_name: gpu for gpu in inventory.gpus},
            SpecRenderer(inventory, self._store.limiter_dir),
        )

    def prepare(self, ref: ClaimRef, still_wanted: Callable[[], bool]) -> Plan:
        """Safe to repeat: it restores lost files, and gives the same plan for the same allocation."""
        with self._working_on(ref.uid):
            # A call that the kubelet gave up on may have been overtaken by the claim's last unprepare.
            if not still_wanted():
                raise ClaimError(Reason.ABANDONED, "the kubelet stopped waiting")
            inventory, gpus, renderer = self._hardware
            if inventory.problem and not gpus:
                raise ClaimError(Reason.NO_DRIVER, f"{inventory.problem} The kubelet will try again.")
            claim = self._reader.claim(ref)
            plan = plan_claim(claim, gpus, self._node_name)
            directory = self._store.directory(ref.uid)
            recorded = self._store.load(ref.uid)
            if recorded and recorded.grant_ids == plan.grant_ids:
                self._store.restore(recorded, renderer.render(recorded, directory))
                return recorded
            refuse_overbooking(claim, gpus)
            refuse_partial_all(claim, gpus.values(), self._slots, self._reader.class_selectors)
            if recorded:
                self._store.remove(ref.uid)  # of an earlier allocation, whose unprepare never came
            self._store.create(plan, renderer.render(plan, directory))
            log.info("prepared %s (%s)", ref, ref.uid)
            return plan

    def unprepare(self, uid: str) -> None:
        """Succeeds for a claim that was never prepared, and must work without the API server."""
        check_uid(uid)
        with self._working_on(uid):
            self._store.remove(uid)
        log.info("unprepared %s", uid)

    @contextmanager
    def _working_on(self, uid: str) -> Iterator[None]:
        with self._locks_guard:
            lock = self._locks.setdefault(uid, threading.Lock())
        try:
            with lock:
                yield
        except ApiError as error:
            raise ClaimError(Reason.API_SERVER, f"{error}. The kubelet will try again.") from error
        except OSError as error:
            raise ClaimError(
                Reason.STORAGE, f"cannot update its files on the node: {error}. Check that path and its disk."
            ) from error
