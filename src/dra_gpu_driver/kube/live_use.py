"""Reads live use from the node plugins' metrics."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import urllib3

from dra_gpu_driver.kube.api import Api, ApiError
from dra_gpu_driver.model.cluster.pods import Pod
from dra_gpu_driver.model.cluster.snapshot import NodeUse, Snapshot, UseKey

log = logging.getLogger(__name__)

# prometheus_client's parser takes over a second for a large cluster. These labels hold only Kubernetes names
# and UUIDs, so nothing in them is escaped.
_SAMPLE = re.compile(
    r"^dra_gpu_((?:claim|unclaimed)_memory_used_bytes|claim_compute_used_ratio)\{(.*)\} (\S+)", re.MULTILINE
)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_TIMEOUT_SECONDS = 2
_AT_ONCE = 8

Fetch = Callable[[Pod, tuple[str, int]], str]


def proxy_path(pod: Pod, port: int, page: str) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}:{port}/proxy/{page}"


def through_api_server(api: Api) -> Fetch:
    """Works from anywhere, for a user who may get pods/proxy."""

    def fetch(pod: Pod, address: tuple[str, int]) -> str:
        return api.text(proxy_path(pod, address[1], "metrics"), _TIMEOUT_SECONDS)

    return fetch


def over_pod_network() -> Fetch:
    """Works inside the cluster, and needs no right."""
    pools = urllib3.PoolManager(timeout=_TIMEOUT_SECONDS, retries=False)

    def fetch(_: Pod, address: tuple[str, int]) -> str:
        host, port = address
        response = pools.request("GET", f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics")
        if response.status != 200:
            raise ApiError(f"{host}:{port} answered {response.status}")
        return response.data.decode(errors="replace")

    return fetch


def plugin_pods(snapshot: Snapshot, driver_namespace: str) -> list[Pod]:
    """Anyone can give a pod the plugin's labels, so only those in the driver's namespace are believed."""
    nodes = {pool.node for pool in snapshot.pools}
    plugins = (pod for pod in snapshot.pods.values() if pod.plugin_address)
    return [pod for pod in plugins if pod.namespace == driver_namespace and pod.node in nodes]


def read_use(plugins: Iterable[Pod], fetch: Fetch) -> Iterator[tuple[str, NodeUse]]:
    """The use on each node whose plugin answers. It reads only a few nodes ahead of its caller."""

    def read(pod: Pod) -> NodeUse | None:
        try:
            return parse_use(fetch(pod, pod.plugin_address)) if pod.plugin_address else None
        except (ApiError, urllib3.exceptions.HTTPError, ValueError, KeyError, OverflowError) as error:
            log.debug("no live use from %s: %s", pod.node, error)
            return None

    remaining = iter(plugins)
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        readings = deque((pod.node, threads.submit(read, pod)) for pod in islice(remaining, _AT_ONCE))
        while readings:
            node, reading = readings.popleft()
            if (use := reading.result()) is not None:
                yield node, use
            readings.extend((pod.node, threads.submit(read, pod)) for pod in islice(remaining, 1))


def parse_use(page: str) -> NodeUse:
    use: dict[UseKey, tuple[int, float]] = {}
    for metric, label_text, value in _SAMPLE.findall(page):
        labels = dict(_LABEL.findall(label_text))
        key = (
            labels["uuid"],
            labels.get("namespace", ""),
            labels.get("claim", ""),
            labels.get("request", ""),
        )
        memory_bytes, percent = use.get(key, (0, 0))
        is_memory = metric.endswith("bytes")
        use[key] = (
            (int(float(value)), percent) if is_memory else (memory_bytes, round(float(value) * 1000) / 10)
        )
    return use
