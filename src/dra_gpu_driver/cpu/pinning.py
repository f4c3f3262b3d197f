"""Which CPUs and how much time each of the node's containers is to have."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dra_gpu_driver.model.cpus import MIN_MILLICPUS, CpuGrant, Mode, format_cpus
from dra_gpu_driver.model.errors import DriverError


@dataclass(frozen=True)
class Pin:
    cpus: frozenset[int]
    millicpus: int | None = None
    """None leaves the container's own limit as it is."""


@dataclass(frozen=True)
class Machine:
    online: frozenset[int]
    reserved: frozenset[int]
    """The pools, and what claims still hold of earlier ones."""


class Pinning:
    """What the runtime has been told. It is never told an empty set, which it would take for "no change"."""

    def __init__(self) -> None:
        self._grants: dict[str, Sequence[CpuGrant]] = {}
        self._users = Counter[str]()
        self._applied: dict[str, Pin | None] = {}
        self._machine: Machine | None = None
        self._starting: dict[str, bool] = {}
        """Whether each was sent an update meanwhile."""

    def knows(self, container: str) -> bool:
        return container in self._grants

    def adopt(self, container: str, grants: Sequence[CpuGrant], present: Pin | None) -> None:
        """For one that exists already. If `present` is wrong, it is among the next `changes`."""
        self.add(container, grants)
        self._applied[container], self._machine = present, None

    def add(self, container: str, grants: Sequence[CpuGrant]) -> None:
        """It counts as starting until `note_start`."""
        self.remove(container)
        self._starting[container] = False
        self._grants[container], self._applied[container] = grants, None
        self._users.update(grant.id for grant in grants)
        self._note(grants)

    def remove(self, container: str) -> None:
        grants = self._grants.pop(container, ())
        self._applied.pop(container, None)
        self._starting.pop(container, None)
        self._users -= Counter(grant.id for grant in grants)
        self._note(grants)

    def note_start(self, container: str) -> bool:
        """True if it must be told again: containerd loses an update for a container that is starting."""
        if was_updated := self._starting.pop(container, False):
            self.doubt([container])
        return was_updated

    def doubt(self, containers: Iterable[str]) -> None:
        """Their last update may not have arrived. They are among the next `changes`."""
        self._applied |= dict.fromkeys(filter(self.knows, containers))
        self._machine = None

    def pin(self, container: str, machine: Machine) -> Pin | None:
        """What a container is given with the reply to its own event."""
        self._applied[container] = wanted = self._wanted(self._grants[container], machine)
        return wanted

    def changes(self, machine: Machine) -> Mapping[str, Pin]:
        """For the containers that no longer have what they should. They count as applied from here on."""
        if machine == self._machine:
            return {}
        self._machine = machine
        wanted = ((container, self._wanted(grants, machine)) for container, grants in self._grants.items())
        changes = {
            container: pin
            for container, pin in wanted
            if pin and not _satisfies(self._applied[container], pin)
        }
        self._applied |= changes
        self._starting |= dict.fromkeys(self._starting.keys() & changes, True)
        return changes

    def _note(self, grants: Iterable[CpuGrant]) -> None:
        if any(grant.mode is Mode.SHARED for grant in grants):
            self._machine = None  # the time of its other users changes

    def _wanted(self, grants: Sequence[CpuGrant], machine: Machine) -> Pin | None:
        if not grants:
            cpus = machine.online - machine.reserved
            return Pin(cpus) if cpus else None
        # Only a container that was created while the plugin was away can have both; it keeps its own cores.
        grants = [grant for grant in grants if grant.mode is Mode.EXCLUSIVE] or grants
        cpus = machine.online & frozenset().union(*(grant.cpu_set for grant in grants))
        # A quota is one container's, so those that use the same request get equal parts of it.
        millicpus = sum(grant.millicpus // self._users[grant.id] for grant in grants if grant.millicpus)
        return Pin(cpus, max(millicpus, MIN_MILLICPUS) if grants[0].millicpus else None) if cpus else None


def refuse_unenforceable(grants: Sequence[CpuGrant], machine: Machine) -> None:
    if len({grant.mode for grant in grants}) > 1:
        pools = {grant.mode: grant.pool for grant in grants}
        raise DriverError(
            f"one container cannot have both cores of pool {pools[Mode.EXCLUSIVE]} and time of pool "
            f"{pools[Mode.SHARED]}: it has one CPU quota, which would also throttle its own cores. "
            "Use two containers, each naming one request."
        )
    for grant in grants:
        if grant.cpu_set.isdisjoint(machine.online):
            raise DriverError(
                f"its CPUs {format_cpus(grant.cpu_set)} are offline. Create the pod and its claim again."
            )


def _satisfies(present: Pin | None, wanted: Pin) -> bool:
    return (
        present is not None and present.cpus == wanted.cpus and wanted.millicpus in (None, present.millicpus)
    )
