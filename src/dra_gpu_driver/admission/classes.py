"""Checks a DeviceClass."""

from dra_gpu_driver.admission.checks import config_mistakes, refuse
from dra_gpu_driver.admission.inventory import Inventory, selects
from dra_gpu_driver.model.claims import Json, parse_selectors
from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME, Mode
from dra_gpu_driver.model.devices import DRIVER_NAME, Device, DeviceType

_USUAL_TYPES = {DRIVER_NAME: DeviceType.GPU, CPU_DRIVER_NAME: Mode.EXCLUSIVE}
_BARE_PLACEHOLDER = Device("", {"type": DeviceType.PLACEHOLDER.value}, {}, shareable=True)


def check_class(spec: Json, inventory: Inventory) -> None:
    mistakes = list(config_mistakes(spec))
    selectors = parse_selectors(spec)
    for driver, usual_type in _USUAL_TYPES.items():
        # Nodes with the same hardware have the same placeholders.
        samples = {repr(each.placeholder): each.placeholder for each in inventory.slices(driver)}
        # A class that names the driver is wrong even before the first node has published anything.
        bare = [_BARE_PLACEHOLDER] if any(driver in each for each in selectors) else []
        if any(device and selects(driver, selectors, device) for device in (*bare, *samples.values())):
            mistakes.append(
                f"it would select the placeholder devices of {driver}, which no pod can use. Add the "
                f'selector: device.driver == "{driver}" && '
                f'device.attributes["{driver}"].type == "{usual_type}"'
            )
            break
    refuse(mistakes)
