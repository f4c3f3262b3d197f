"""Events, for what an operator should see without reading logs."""

import logging
from datetime import UTC, datetime

from dra_gpu_driver.kube.api import Api, ApiError
from dra_gpu_driver.model.devices import DRIVER_NAME

log = logging.getLogger(__name__)


def warn_on_node(api: Api, node_name: str, reason: str, message: str) -> None:
    """Log the message and show it in `kubectl describe node`. Never raises: an Event is only a courtesy."""
    log.warning("%s", message)
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    event = {
        "metadata": {"generateName": f"{DRIVER_NAME}-"},
        # The kubelet, too, gives the node's name as its UID, and kubectl looks for that.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_name},
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": DRIVER_NAME, "host": node_name},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        api.create("/api/v1/namespaces/default/events", event)
    except ApiError as error:
        log.warning("could not record the Event %s: %s", reason, error)
