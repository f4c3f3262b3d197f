"""Takes stock of the node."""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from dra_gpu_driver.hardware.driver_root import DriverRoot
from dra_gpu_driver.hardware.nvml import read_gpus, session
from dra_gpu_driver.hardware.sysfs import has_nvidia_gpu
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.inventory import DriverFiles, Inventory


class Discovery:
    """A process can load only one NVML, so one instance must do all of its discovery."""

    def __init__(self, driver_root: Path, host_root: Path, sysfs_root: Path) -> None:
        self._driver_root = partial(DriverRoot, driver_root, host_root)
        self._sysfs_root = sysfs_root
        self._loaded_nvml: tuple[int, int] | None = None

    def take_inventory(self) -> Inventory:
        driver_root = self._driver_root()
        try:
            survey = read_gpus(self._library(driver_root), self._sysfs_root)
        except DriverError as error:
            # Node images often carry the driver whether or not there is a card, so the PCI bus decides.
            return Inventory(problem=_unusable(error) if has_nvidia_gpu(self._sysfs_root) else None)
        try:
            files = driver_root.files(survey.driver_version) if survey.gpus else DriverFiles()
        except DriverError as error:
            return Inventory(problem=_unusable(error))
        return Inventory(survey.gpus, files, " ".join(survey.left_out) or None)

    def driver_has_changed(self, inventory: Inventory) -> bool:
        """If so, only a new process can use the new driver."""
        driver_root = self._driver_root()
        if self._loaded_nvml and self._loaded_nvml != _identity(driver_root.nvml_library()):
            return True
        return bool(inventory.gpus) and not driver_root.still_has(inventory.files)

    def nvml_session(self) -> AbstractContextManager[None]:
        return session(self._library(self._driver_root()))

    def _library(self, driver_root: DriverRoot) -> Path:
        library = driver_root.nvml_library()
        if library is None:
            raise DriverError(
                f"there is no NVIDIA driver under {driver_root.path}. Install one, or point --driver-root "
                "at it: /run/nvidia/driver for the GPU Operator, /home/kubernetes/bin/nvidia on GKE."
            )
        self._loaded_nvml = self._loaded_nvml or _identity(library)
        return library


def _identity(library: Path | None) -> tuple[int, int] | None:
    try:
        status = library.stat() if library else None
    except FileNotFoundError:
        return None
    return status and (status.st_dev, status.st_ino)


def _unusable(error: DriverError) -> str:
    return f"The node's GPUs cannot be offered: {error}"
