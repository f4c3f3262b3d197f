"""What the daemon is told at its start."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dra_gpu_driver.model.devices import DRIVER_NAME
from dra_gpu_driver.publish.features import Placeholders


@dataclass(frozen=True)
class Settings:
    node_name: str
    kubeconfig: Path | None
    kubelet_dir: Path
    """Absolute, and the same here as on the host: the kubelet and the runtime are given paths below it."""
    cdi_dir: Path
    driver_root: Path
    """Absolute, as the host sees it."""
    host_root: Path
    sysfs_root: Path
    slots: int
    placeholders: Placeholders
    over_limit: Literal["kill", "report"]
    http_address: tuple[str, int] | None

    @property
    def plugin_dir(self) -> Path:
        return self.kubelet_dir / "plugins" / DRIVER_NAME

    @property
    def claims_dir(self) -> Path:
        return self.plugin_dir / "claims"

    @property
    def dra_socket(self) -> Path:
        return self.plugin_dir / "dra.sock"

    @property
    def registration_socket(self) -> Path:
        return self.kubelet_dir / "plugins_registry" / f"{DRIVER_NAME}-reg.sock"
