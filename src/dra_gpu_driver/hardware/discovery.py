"""Takes stock of the node."""

from pathlib import Path

from dra_gpu_driver.hardware.driver_root import DriverRoot
from dra_gpu_driver.hardware.nvml import read_gpus
from dra_gpu_driver.hardware.sysfs import has_nvidia_gpu
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.inventory import Inventory


def discover(driver_root: DriverRoot, sysfs_root: Path) -> Inventory:
    """An empty inventory on a node with no GPU; a DriverError where there are GPUs that cannot be used.

    Node images often carry the driver whether or not there is a card, so the PCI bus decides which it is.
    """
    library = driver_root.nvml_library()
    try:
        if library is None:
            raise DriverError(
                f"there is no NVIDIA driver under {driver_root.path}. Install one, or point --driver-root "
                "at it: /run/nvidia/driver for the GPU Operator, /home/kubernetes/bin/nvidia on GKE."
            )
        driver_version, gpus = read_gpus(library, sysfs_root)
    except DriverError:
        if has_nvidia_gpu(sysfs_root):
            raise
        return Inventory()
    return Inventory(gpus, driver_root.files(driver_version)) if gpus else Inventory()
