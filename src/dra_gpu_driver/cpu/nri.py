"""The NRI plugin: answers the runtime's events with cpusets and quotas. It lasts for one connection."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from dra_gpu_driver._built.nri import api_pb2 as wire
from dra_gpu_driver.cpu.nri_link import Methods
from dra_gpu_driver.cpu.pinning import Machine, Pin, Pinning, refuse_unenforceable
from dra_gpu_driver.model.cpus import CpuGrant, format_cpus, parse_cpus
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.names import is_dns_label
from dra_gpu_driver.prepare.store import ClaimStore

_EVENTS = (wire.CREATE_CONTAINER, wire.POST_START_CONTAINER, wire.UPDATE_CONTAINER, wire.STOP_CONTAINER)
_PERIOD_MICROSECONDS = 100_000


class NriPlugin:
    def __init__(
        self,
        store: ClaimStore[CpuGrant],
        machine: Callable[[], Machine],
        shared_cpus: frozenset[int],
        on_synchronized: Callable[[], None],
    ) -> None:
        self._store = store
        self._machine = machine
        self._shared_cpus = shared_cpus
        self._on_synchronized = on_synchronized
        self._claims_prefix = os.fsencode(store.claims_dir) + b"/"
        self._pinning = Pinning()
        self._has_missed_one = False
        self._without_record: list[wire.Container] = []

    def is_done(self) -> bool:
        """A container that got past can be updated only on a new connection, which starts with a list."""
        return self._has_missed_one or any(map(self._can_be_read, self._without_record))

    def methods(self) -> Methods:
        return {
            "Configure": lambda _: wire.ConfigureResponse(events=sum(1 << event - 1 for event in _EVENTS)),
            "Synchronize": self._synchronize,
            "CreateContainer": self._create,
            "UpdateContainer": self._update,
            "StopContainer": self._stop,
            "PostStartContainer": self._after_start,
            "StateChange": self._after_start,
            "Shutdown": lambda _: wire.Empty(),
        }

    def _synchronize(self, request: wire.SynchronizeRequest) -> wire.SynchronizeResponse:
        for container in request.containers:
            if container.state == wire.CONTAINER_STOPPED:
                continue
            try:
                self._pinning.add(container.id, self._grants(container), _present_pin(container))
            except DriverError:
                self._without_record.append(container)
        if request.more:
            return wire.SynchronizeResponse(more=True)
        self._on_synchronized()
        return wire.SynchronizeResponse(update=self._changes(self._machine()))

    def _create(self, request: wire.ContainerRequest) -> wire.CreateContainerResponse:
        grants, machine = self._grants(request.container), self._machine()
        refuse_unenforceable(grants, machine)
        self._pinning.add(request.container.id, grants, None)
        adjustment = wire.ContainerAdjustment()
        if pin := self._pinning.pin(request.container.id, machine):
            adjustment.linux.resources.CopyFrom(_resources(pin))
            if grants:
                for name, cpus in (("CMK_CPUS_ASSIGNED", pin.cpus), ("CMK_CPUS_SHARED", self._shared_cpus)):
                    adjustment.env.add(key=name, value=",".join(map(str, sorted(cpus))))
        return wire.CreateContainerResponse(adjust=adjustment, update=self._changes(machine))

    def _update(self, request: wire.ContainerRequest) -> wire.UpdatesResponse:
        """The kubelet's own update, as for a resize, must not undo the pin."""
        container = request.container.id
        pin = self._pinning.pin(container, self._machine()) if self._pinning.knows(container) else None
        return wire.UpdatesResponse(update=[_update(container, pin)] if pin else [])

    def _stop(self, request: wire.ContainerRequest) -> wire.UpdatesResponse:
        self._pinning.remove(request.container.id)
        return wire.UpdatesResponse(update=self._changes(self._machine()))

    def _after_start(self, request: wire.ContainerRequest | wire.StateChangeEvent) -> wire.Empty:
        """One that was being created while this connection was made is in neither the list nor an event."""
        if request.container.state != wire.CONTAINER_STOPPED and not self._pinning.knows(
            request.container.id
        ):
            self._has_missed_one = True
        return wire.Empty()

    def _changes(self, machine: Machine) -> list[wire.ContainerUpdate]:
        return [_update(container, pin) for container, pin in self._pinning.changes(machine).items()]

    def _can_be_read(self, container: wire.Container) -> bool:
        return all(self._store.peek(uid) for uid, _ in self._granted_mounts(container))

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
