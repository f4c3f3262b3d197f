"""The CPU driver: joins the pools to slices and claims, and keeps the NRI plugin connected."""

import logging
import time
from collections.abc import Iterator
from typing import NoReturn

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_gpu_driver.cpu.nri import NriPlugin
from dra_gpu_driver.cpu.nri_session import NriSession
from dra_gpu_driver.cpu.pinning import Machine
from dra_gpu_driver.cpu.pools import PoolPart, resolve_pools
from dra_gpu_driver.cpu.provider import CpuProvider
from dra_gpu_driver.cpu.topology import read_cores, read_online
from dra_gpu_driver.doctor.cpus import NRI_FIX, STATIC_POLICY_FIX, has_static_policy
from dra_gpu_driver.hardware.driver_root import on_host
from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME, CpuGrant, Mode
from dra_gpu_driver.model.devices import Device
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.node.driver import NodeDriver, Surroundings
from dra_gpu_driver.publish.slices import Layout

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.25
# A runtime that restarts is back within this, and the pools then need not leave their slices.
_OUTAGE_SECONDS = 10
_CHECK_SECONDS = 2
_SHARING_IS_OFF = (
    "they need the feature gate DRAConsumableCapacity. Turn it on in all of the cluster's components."
)


class CpuDriver(Collector):
    def __init__(self, around: Surroundings) -> None:
        self._around, settings = around, around.settings
        self.driver = NodeDriver(CPU_DRIVER_NAME, around, CpuGrant.from_record, self._offer)
        self._parts: list[PoolPart] = []
        self._settings_error: str | None = None
        self._link_error = ""
        self._link_lost_at: float | None = None
        self._is_decided = False
        self._connected_at: float | None = None
        self._is_static = self._has_static_policy()
        self.problem: str | None = None
        if settings.cpu_pools:
            # Not fatal: one setting covers unlike nodes, and their GPUs must go on working.
            try:
                self._parts = resolve_pools(settings.cpu_pools, read_cores(settings.sysfs_root))
            except (DriverError, OSError, ValueError) as error:
                self._settings_error = str(error)
        self._pooled = frozenset[int]().union(*(part.cpus for part in self._parts))
        self.driver.health.report({part.device_name: None for part in self._parts})
        self.driver.use(CpuProvider(self._parts, self._settings_error))
        around.metrics.registry.register(self)

    def lead(self) -> None:
        self.driver.lead()
        self._around.jobs.start(self._keep_pinning)
        self._around.jobs.repeat(self._review, _CHECK_SECONDS)

    def collect(self) -> Iterator[Metric]:
        is_offering = bool(self._is_decided and self._parts and not self.problem)
        if self._around.settings.cpu_pools:
            yield GaugeMetricFamily(
                "dra_gpu_cpu_pools_offered", "1 while the node's CPU pools are offered.", is_offering
            )

    def _keep_pinning(self) -> NoReturn:
        shared = frozenset[int]().union(*(part.cpus for part in self._parts if part.mode is Mode.SHARED))
        while True:
            if self._should_pin():
                self._pin(NriPlugin(self.driver.store, self._machine, shared))
            self._is_decided = True
            time.sleep(_CHECK_SECONDS if self.problem or not self._parts else _RECONNECT_SECONDS)

    def _pin(self, plugin: NriPlugin) -> None:
        socket = on_host(self._around.settings.host_root, self._around.settings.nri_socket)
        session = NriSession(socket, plugin)
        try:
            session.run(lambda: self._on_connected(session), lambda: self._is_static)
        except DriverError as error:
            # If it was never connected, there is nothing to wait out.
            lost_at = time.monotonic() if self._is_decided else -_OUTAGE_SECONDS
            self._link_lost_at, self._link_error = self._link_lost_at or lost_at, str(error)
        self._connected_at = None

    def _should_pin(self) -> bool:
        return bool(self._parts or self.driver.store.bookings.plans()) and not self._is_static

    def _on_connected(self, session: NriSession) -> None:
        log.info("pinning containers through NRI")
        self._around.jobs.start(session.keep_repairing)
        self._connected_at, self._is_decided = time.monotonic(), True
        self.driver.publisher.refresh()

    def _machine(self) -> Machine:
        held = (grant.cpu_set for _, grant in self.driver.store.bookings.everywhere())
        return Machine(read_online(self._around.settings.sysfs_root), self._pooled.union(*held))

    def _offer(self, layout: Layout) -> list[Device] | None:
        if not self._is_decided:
            return None
        return [part.as_device() for part in self._parts if layout.sharing and not self._cause()]

    def _review(self) -> None:
        self._is_static, connected_at = self._has_static_policy(), self._connected_at
        # A runtime can accept the plugin and drop it at once.
        if connected_at and time.monotonic() - connected_at > _CHECK_SECONDS:
            self._link_lost_at = None
        cause = self._cause()
        problem = cause and f"The CPU pools are not offered: {cause}"
        if problem != self.problem:
            self.problem = problem
            self.driver.use(CpuProvider(self._parts, problem))
            if problem:
                self._around.events.warn_on_node("CPUPoolsUnusable", problem)
        self.driver.publisher.refresh()

    def _cause(self) -> str | None:
        layout, lost_at = self.driver.publisher.layout, self._link_lost_at
        if not self._parts:
            return self._settings_error
        if self._is_static:
            return f"the kubelet's static CPU policy is on. {STATIC_POLICY_FIX}"
        if lost_at is not None and time.monotonic() - lost_at > _OUTAGE_SECONDS:
            return (
                f"NRI does not answer at {self._around.settings.nri_socket} ({self._link_error}). {NRI_FIX}"
            )
        return _SHARING_IS_OFF if layout and not layout.sharing else None

    def _has_static_policy(self) -> bool:
        try:
            return has_static_policy(self._around.settings.host_root, self._around.settings.kubelet_dir)
        except OSError:  # which must not stop the GPUs
            return False
