"""The DeviceClasses that the chart installs."""

from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME, Mode
from dra_gpu_driver.model.devices import DRIVER_NAME

GPU_CLASS = DRIVER_NAME
MIG_CLASS = "mig.dra.internal"
ADMIN_CLASS = f"admin.{DRIVER_NAME}"
EXCLUSIVE_CLASS = f"{Mode.EXCLUSIVE}.{CPU_DRIVER_NAME}"
SHARED_CLASS = f"{Mode.SHARED}.{CPU_DRIVER_NAME}"
ALL_CLASSES = (GPU_CLASS, MIG_CLASS, ADMIN_CLASS, EXCLUSIVE_CLASS, SHARED_CLASS)
