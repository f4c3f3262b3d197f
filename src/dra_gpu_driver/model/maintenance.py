"""Whether someone is about to reset the node's GPUs, change their MIG mode, or unload their driver."""

from collections.abc import Mapping

MAINTENANCE_LABEL = "dra.internal/maintenance"
# The GPU Operator stops its own NVML clients by giving their labels such a value.
_OPERATOR_LABELS, _OPERATOR_PAUSE = "nvidia.com/gpu.deploy.", "paused-for-"


def is_in_maintenance(node_labels: Mapping[str, str]) -> bool:
    return node_labels.get(MAINTENANCE_LABEL, "false") != "false" or any(
        name.startswith(_OPERATOR_LABELS) and _OPERATOR_PAUSE in value for name, value in node_labels.items()
    )
