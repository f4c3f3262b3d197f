"""The GPU models that can be simulated, and the `--gpus` syntax."""

import re
from dataclasses import dataclass

from dra_gpu_driver.model.errors import DriverError

MAX_GPUS = 64


@dataclass(frozen=True)
class Profile:
    product_name: str
    total_mib: int
    reserved_mib: int
    nvml_architecture: int
    compute_capability: tuple[int, int]
    multiprocessors: int
    pci_device_id: int


PROFILES = {
    "t4": Profile("Tesla T4", 15360, 450, 6, (7, 5), 40, 0x1EB8),
    "a10": Profile("NVIDIA A10", 23028, 440, 7, (8, 6), 72, 0x2236),
    "a100": Profile("NVIDIA A100-SXM4-80GB", 81920, 768, 7, (8, 0), 108, 0x20B2),
    "h100": Profile("NVIDIA H100 80GB HBM3", 81559, 480, 9, (9, 0), 132, 0x2330),
}


def parse_gpu_list(text: str) -> list[Profile]:
    """Expand a list such as `h100x8,a10`, keeping its order."""
    profiles: list[Profile] = []
    for entry in text.split(","):
        match = re.fullmatch(r"\s*(\w+?)\s*(?:x\s*([1-9][0-9]{0,8}))?\s*", entry.lower())
        if not match or match[1] not in PROFILES:
            raise DriverError(
                f"cannot simulate {entry.strip()!r}. Name one of {', '.join(PROFILES)}, "
                "with an optional count of 1 or more: h100x8,a10"
            )
        count = int(match[2] or 1)
        if len(profiles) + count > MAX_GPUS:
            raise DriverError(f"at most {MAX_GPUS} GPUs can be simulated on one node; ask for fewer")
        profiles += [PROFILES[match[1]]] * count
    return profiles
