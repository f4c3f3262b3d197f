"""The labels by which operators steer the driver."""

from collections.abc import Mapping

CONVERT_LABEL = "dra.internal/convert"
MAINTENANCE_LABEL = "dra.internal/maintenance"
# The GPU Operator stops its own NVML clients by giving their labels such a value.
_OPERATOR_LABELS, _OPERATOR_PAUSE = "nvidia.com/gpu.deploy.", "paused-for-"


def is_in_maintenance(node_labels: Mapping[str, str]) -> bool:
    """Whether someone is about to reset its GPUs, change their MIG mode, or unload their driver."""
    return node_labels.get(MAINTENANCE_LABEL, "false") != "false" or any(
        name.startswith(_OPERATOR_LABELS) and _OPERATOR_PAUSE in value for name, value in node_labels.items()
    )
