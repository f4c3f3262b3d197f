"""The NRI plugin: answers the runtime's events with cpusets and quotas. It lasts for one session."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from dra_gpu_driver._built.nri import api_pb2 as wire
from dra_gpu_driver.cpu.pinning import Machine, Pin, Pinning, refuse_unenforceable
from dra_gpu_driver.model.cpus import CpuGrant, format_cpus, parse_cpus
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.names import is_dns_label
from dra_gpu_driver.prepare.store import ClaimStore

# A container that ends at once can be reported as stopped before it is reported as started.
_STOPS_REMEMBERED = 1024
_PERIOD_MICROSECONDS = 100_000


class NriPlugin:
    """Its calls must not overlap."""

    def __init__(
        self, store: ClaimStore[CpuGrant], machine: Callable[[], Machine], shared_cpus: frozenset[int]
    ) -> None:
        self.wants_synchronizing = threading.Event()
        """Set when a container is wrong, and no reply is due that could put it right."""
        self._store = store
        self._machine = machine
        self._shared_cpus = shared_cpus
        self._claims_prefix = os.fsencode(store.claims_dir) + b"/"
        self._pinning = Pinning()
        self._stopped = deque[str](maxlen=_STOPS_REMEMBERED)
        self._without_record: dict[str, wire.Container] = {}
        self._last_synchronized: list[str] = []

    def look_for_rebuilt_records(self) -> None:
        for container in self._without_record.values():
            with suppress(DriverError):
                self._grants(container)
                self.wants_synchronizing.set()

    def doubt_last_synchronization(self) -> None:
        self._pinning.doubt(self._last_synchronized)
        self.wants_synchronizing.set()

    def synchronize(self, request: wire.SynchronizeRequest) -> wire.SynchronizeResponse:
        for container in request.containers:
            if container.state != wire.CONTAINER_STOPPED and container.id not in self._stopped:
                self._take_in(container)
        if request.more:
            return wire.SynchronizeResponse(more=True)
        updates = self._changes(self._machine())
        self._last_synchronized = [update.container_id for update in updates]
        return wire.SynchronizeResponse(update=updates)

    def create(self, request: wire.ContainerRequest) -> wire.CreateContainerResponse:
        grants, machine = self._grants(request.container), self._machine()
        refuse_unenforceable(grants, machine)
        self._pinning.add(request.container.id, grants)
        adjustment = wire.ContainerAdjustment()
        if pin := self._pinning.pin(request.container.id, machine):
            adjustment.linux.resources.CopyFrom(_resources(pin))
            if grants:
                for name, cpus in (("CMK_CPUS_ASSIGNED", pin.cpus), ("CMK_CPUS_SHARED", self._shared_cpus)):
                    adjustment.env.add(key=name, value=",".join(map(str, sorted(cpus))))
        return wire.CreateContainerResponse(adjust=adjustment, update=self._changes(machine))

    def update(self, request: wire.ContainerRequest) -> wire.UpdatesResponse:
        """The kubelet's own update, as for a resize, must not undo the pin."""
        container = request.container.id
        pin = self._pinning.pin(container, self._machine()) if self._pinning.knows(container) else None
        return wire.UpdatesResponse(update=[_update(container, pin)] if pin else [])

    def stop(self, request: wire.ContainerRequest) -> wire.UpdatesResponse:
        self._pinning.remove(request.container.id)
        self._without_record.pop(request.container.id, None)
        self._stopped.append(request.container.id)
        return wire.UpdatesResponse(update=self._changes(self._machine()))

    def after_start(self, request: wire.ContainerRequest | wire.StateChangeEvent) -> wire.Empty:
        """One that was being created while the session began is in neither its list nor an event."""
        container = request.container.id
        was_missed = not self._pinning.knows(container) and container not in self._stopped
        if was_missed or self._pinning.note_start(container):
            self.wants_synchronizing.set()
        return wire.Empty()

    def _take_in(self, container: wire.Container) -> None:
        if not self._pinning.knows(container.id):
            try:
                self._pinning.adopt(container.id, self._grants(container), _present_pin(container))
            except DriverError:
                self._without_record[container.id] = container
                return
            self._without_record.pop(container.id, None)
        if container.state == wire.CONTAINER_RUNNING:
            self._pinning.note_start(container.id)

    def _changes(self, machine: Machine) -> list[wire.ContainerUpdate]:
        return [_update(container, pin) for container, pin in self._pinning.changes(machine).items()]

    def _grants(self, container: wire.Container) -> Sequence[CpuGrant]:
        grants: dict[str, CpuGrant] = {}
        for uid, grant_id in self._granted_mounts(container):
            # From the disk: during an upgrade the other plugin prepares claims.
            plan = self._store.peek(uid)
            if plan is None:
                raise DriverError(f"the record of its claim {uid} is lost. It is being rebuilt.")
            grants |= {grant.id: grant for grant in plan.grants if grant.id == grant_id}
        return list(grants.values())

    def _granted_mounts(self, container: wire.Container) -> Iterator[tuple[str, str]]:
        """A pod could name the same path as a volume, but runtimes mount every volume with `rbind`."""
        for mount in container.mounts:
            if mount.source.startswith(self._claims_prefix) and "rbind" not in mount.options:
                uid, _, grant_id = os.fsdecode(mount.source.removeprefix(self._claims_prefix)).partition("/")
                if is_dns_label(uid):
                    yield uid, grant_id


def _present_pin(container: wire.Container) -> Pin | None:
    cpu = container.linux.resources.cpu
    with suppress(ValueError):
        return Pin(parse_cpus(cpu.cpus), 1000 * cpu.quota.value // (cpu.period.value or _PERIOD_MICROSECONDS))
    return None


def _update(container: str, pin: Pin) -> wire.ContainerUpdate:
    # CRI-O would otherwise fail the event that this is the reply to, as when the container has just ended.
    linux = wire.LinuxContainerUpdate(resources=_resources(pin))
    return wire.ContainerUpdate(container_id=container, linux=linux, ignore_failure=True)


@lru_cache(maxsize=16)
def _resources(pin: Pin) -> wire.LinuxResources:
    cpu = wire.LinuxCPU(cpus=format_cpus(pin.cpus))
    if pin.millicpus:
        cpu.quota.value, cpu.period.value = pin.millicpus * _PERIOD_MICROSECONDS // 1000, _PERIOD_MICROSECONDS
    return wire.LinuxResources(cpu=cpu)
