"""Keeps the node's ResourceSlices equal to its GPUs."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import NoReturn

from dra_gpu_driver.kube.api import RESOURCE_API, Api, ApiError
from dra_gpu_driver.kube.events import Events
from dra_gpu_driver.model.devices import DRIVER_NAME, Gpu
from dra_gpu_driver.publish.changes import Changes, Pool, plan_changes
from dra_gpu_driver.publish.features import Placeholders, choose_layout
from dra_gpu_driver.publish.slices import Layout, slice_contents

log = logging.getLogger(__name__)

_SLICES = f"{RESOURCE_API}/resourceslices"
_WATCH_SECONDS = (1200, 1800)
# Bounds the write rate, should something else keep changing the slices back.
_MIN_ROUND_SECONDS = 0.5
_MAX_RETRY_SECONDS = 8
_SHARING_IS_OFF = (
    "GPUs are offered whole: this cluster drops the fields that sharing needs. To share them, turn on the "
    "feature gate DRAConsumableCapacity on the API server, scheduler, controller manager and kubelet."
)


class Publisher:
    def __init__(
        self,
        api: Api,
        events: Events,
        node_name: str,
        slots: int,
        placeholders: Placeholders,
        on_write: Callable[[str], None],
    ) -> None:
        self._api = api
        self._events = events
        self._node_name = node_name
        self._slots = slots
        self._placeholders = placeholders
        self._on_write = on_write
        self._ours = {"fieldSelector": f"spec.nodeName={node_name},spec.driver={DRIVER_NAME}"}
        self.layout: Layout | None = None
        self.problem: str | None = "the GPUs are not published yet"

    def keep_published(self, gpus: Sequence[Gpu]) -> NoReturn:
        """Every round starts from a fresh list, so there is no cache that could hide a deleted slice."""
        pause = _MIN_ROUND_SECONDS
        layout = None
        while True:
            started = time.monotonic()
            try:
                layout = layout or self._choose_layout()
                version = self._synchronize(gpus, layout)
                self.problem, pause = None, _MIN_ROUND_SECONDS
                if not self._api.stays_unchanged(
                    _SLICES, self._ours, version, random.randint(*_WATCH_SECONDS)
                ):
                    layout = None  # the API server may have restarted with other gates
                time.sleep(max(0.0, started + _MIN_ROUND_SECONDS - time.monotonic()))
            except ApiError as error:
                self._report(error)
                layout = None
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _MAX_RETRY_SECONDS)

    def withdraw(self) -> bool:
        """Delete what an earlier run published. False if that has to be tried again."""
        try:
            stored = self._api.get(_SLICES, self._ours)["items"]
            self._apply(Changes(delete=tuple(item["metadata"]["name"] for item in stored)))
        except ApiError as error:
            self._report(error)
            return False
        return True

    def _choose_layout(self) -> Layout:
        layout = choose_layout(self._api, self._node_name, self._slots, self._placeholders)
        if layout != self.layout and not layout.sharing:
            self._events.warn_on_node("GPUSharingOff", _SHARING_IS_OFF)
        self.layout = layout
        return layout

    def _synchronize(self, gpus: Sequence[Gpu], layout: Layout) -> str:
        """Returns the resource version at which the slices were seen to be right."""
        node = self._api.find(f"/api/v1/nodes/{self._node_name}")
        if node is None:
            raise ApiError(
                f"there is no Node {self._node_name}. Check --node-name against `kubectl get nodes`."
            )
        pool = Pool(DRIVER_NAME, self._node_name, node["metadata"]["uid"], slice_contents(gpus, layout))
        listing = self._api.get(_SLICES, self._ours)
        if changes := plan_changes(pool, listing["items"]):
            self._apply(changes)
            listing = self._api.get(_SLICES, self._ours)
            if plan_changes(pool, listing["items"]):
                raise ApiError(
                    "the slices changed as they were written. Is a webhook or another plugin at work?"
                )
            log.info("published %d GPUs, %s", len(gpus), "shareable" if layout.sharing else "whole")
        return str(listing["metadata"]["resourceVersion"])

    def _apply(self, changes: Changes) -> None:
        for item in changes.create:
            self._api.create(_SLICES, item)
            self._on_write("create")
        for item in changes.replace:
            self._api.replace(f"{_SLICES}/{item['metadata']['name']}", item)
            self._on_write("update")
        for name in changes.delete:
            self._api.delete(f"{_SLICES}/{name}")
            self._on_write("delete")

    def _report(self, error: ApiError) -> None:
        problem = f"cannot publish: {error}"
        if error.status == HTTPStatus.NOT_FOUND and self.layout is None:
            problem += f". The driver needs {RESOURCE_API}, which Kubernetes serves from 1.34 on."
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
