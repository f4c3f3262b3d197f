"""What XIDs and NVML's answers mean for a card, and when they stop meaning it."""

import enum
from dataclasses import dataclass, replace
from typing import Self

from dra_gpu_driver.hardware.cards import Card
from dra_gpu_driver.model.inventory import Fault
from dra_gpu_driver.model.labels import MAINTENANCE_LABEL

# A program's own faults, as NVIDIA's drivers list them; then those that NVIDIA's catalogue asks no more than
# a program's restart for; and 154, which only announces a recovery action.
HARMLESS_XIDS = frozenset({13, 31, 43, 45, 68, 109, 63, 92, 94, 154})
# Drivers before R570 name no recovery action, so there the catalogue's must do.
_XIDS_THAT_NEED_A_RESET = frozenset({48, 62, 64, 74, 79, 95, 119, 120, 140})
_FELL_OFF_THE_BUS = 79
_QUIET_SECONDS = 60


class Recovery(enum.StrEnum):
    NONE = "none"
    RESET = "reset"
    REBOOT = "reboot"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Xid:
    code: int
    gpu_instance: int | None
    """None for the whole card."""
    at: float
    """By the monotonic clock, which holds until a reboot."""


@dataclass(frozen=True)
class Condition:
    """Of the card at one NVML index."""

    card: Card | None = None
    """As it was last read."""
    error: str | None = None
    hangs: bool = False
    recovery: Recovery = Recovery.UNKNOWN
    xids: tuple[Xid, ...] = ()

    def after_answer(self, card: Card, recovery: Recovery, now: float) -> Self:
        was_reset = self.recovery in (Recovery.RESET, Recovery.REBOOT) and recovery is Recovery.NONE
        is_same = self.card is None or self.card.uuid == card.uuid
        is_back = self.error is not None
        xids = (
            xid
            for xid in self.xids
            if (now - xid.at < _QUIET_SECONDS or _outlasts_quiet(xid, recovery))
            and not (is_back and xid.code == _FELL_OFF_THE_BUS)
        )
        return type(self)(card, recovery=recovery, xids=tuple(xids) if is_same and not was_reset else ())

    def after_error(self, error: str, *, asks_for_reset: bool) -> Self:
        return replace(
            self, error=error, hangs=False, recovery=Recovery.RESET if asks_for_reset else self.recovery
        )

    def after_xid(self, xid: Xid) -> Self:
        if not (self.card and self.card.mig_instances):
            xid = replace(xid, gpu_instance=None)
        others = (old for old in self.xids if (old.code, old.gpu_instance) != (xid.code, xid.gpu_instance))
        # What the driver last said of recovery was said before this.
        recovery = Recovery.UNKNOWN if self.recovery is Recovery.NONE else self.recovery
        return replace(self, recovery=recovery, xids=(*others, xid))

    def fault(self, gpu_instance: int | None = None) -> Fault | None:
        """Of the card, or of one of its MIG instances."""
        if self.hangs:
            return Fault(
                "unresponsive", "It does not answer NVML. Reset it or reboot the node, if that lasts."
            )
        if self.error is not None:
            return Fault("lost", f"NVML cannot reach it: {self.error}. Reboot the node, if that lasts.")
        if self.recovery is Recovery.REBOOT:
            advice = "Drain the node and reboot it."
        elif self.recovery is Recovery.RESET or any(_outlasts_quiet(xid, self.recovery) for xid in self.xids):
            advice = (
                f"End the pods that use it, label the node {MAINTENANCE_LABEL}=true, reset it with "
                "`nvidia-smi --gpu-reset`, and remove the label."
            )
        else:
            advice = f"It counts as healthy again after {_QUIET_SECONDS} seconds without another."
        if codes := [xid.code for xid in self.xids if xid.gpu_instance in (None, gpu_instance)]:
            return Fault(f"xid-{codes[0]}", f"It reported XID {codes[0]}. {advice}")
        if self.recovery in (Recovery.RESET, Recovery.REBOOT):
            return Fault(f"needs-{self.recovery}", f"The NVIDIA driver asks for a {self.recovery}. {advice}")
        return None


def _outlasts_quiet(xid: Xid, recovery: Recovery) -> bool:
    return (
        xid.code in _XIDS_THAT_NEED_A_RESET if recovery is Recovery.UNKNOWN else recovery is not Recovery.NONE
    )
