"""Which of the free cores a claim gets."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from dra_gpu_driver.cpu.topology import Core


def choose_cores(free: Sequence[Core], count: int) -> list[Core]:
    """Of one kind if it can be, the faster first; then under as few caches as will hold them."""
    kinds = sorted(
        _grouped(free, lambda core: core.strength), key=lambda kind: kind[0].strength, reverse=True
    )
    if fitting := next((kind for kind in kinds if len(kind) >= count), None):
        return _pack(fitting, count, 0)
    return [core for kind in kinds for core in kind][:count]


def _pack(cores: Sequence[Core], count: int, depth: int) -> list[Core]:
    if count == len(cores) or depth >= len(cores[0].caches):
        return list(cores[:count])
    groups = sorted(_grouped(cores, lambda core: core.caches[depth : depth + 1]), key=len, reverse=True)
    chosen: list[Core] = []
    while len(groups[0]) < count - len(chosen):
        chosen += groups.pop(0)
    # The smallest that will do, so that larger ones stay whole for later claims.
    rest = count - len(chosen)
    return chosen + _pack(min((group for group in groups if len(group) >= rest), key=len), rest, depth + 1)


def _grouped(cores: Sequence[Core], key: Callable[[Core], Hashable]) -> list[list[Core]]:
    groups = defaultdict(list)
    for core in cores:
        groups[key(core)].append(core)
    return list(groups.values())
