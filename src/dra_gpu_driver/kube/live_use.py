"""Reads live use from the node plugins' metrics."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from dra_gpu_driver.kube.api import Api, ApiError
from dra_gpu_driver.model.cluster.pods import Pod
from dra_gpu_driver.model.cluster.snapshot import NodeUse, Snapshot, UseKey

log = logging.getLogger(__name__)

_MEMORY = ("dra_gpu_claim_memory_used_bytes", "dra_gpu_unclaimed_memory_used_bytes")
_COMPUTE = "dra_gpu_claim_compute_used_ratio"
_TIMEOUT_SECONDS = 2
_AT_ONCE = 8

Fetch = Callable[[Pod, tuple[str, int]], str]


def through_api_server(api: Api) -> Fetch:
    """Works from anywhere, for a user who may get pods/proxy."""

    def fetch(pod: Pod, address: tuple[str, int]) -> str:
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}:{address[1]}/proxy/metrics"
        return api.text(path, _TIMEOUT_SECONDS)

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


def read_use(plugins: Iterable[Pod], fetch: Fetch) -> Iterator[tuple[str, NodeUse | None]]:
    """Each node's use, or None if its plugin does not answer."""

    def read(pod: Pod) -> tuple[str, NodeUse | None]:
        try:
            return pod.node, parse_use(fetch(pod, pod.plugin_address)) if pod.plugin_address else None
        except (ApiError, urllib3.exceptions.HTTPError, ValueError, KeyError, OverflowError) as error:
            log.debug("no live use from %s: %s", pod.node, error)
            return pod.node, None

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        yield from threads.map(read, plugins)


def parse_use(page: str) -> NodeUse:
    # The parser is slow, and most of the page is about other things.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith((*_MEMORY, _COMPUTE)))
    use: dict[UseKey, tuple[int, float]] = defaultdict(lambda: (0, 0))
    for family in text_string_to_metric_families(wanted):
        for name, labels, value, *_ in family.samples:
            key = (
                labels["uuid"],
                labels.get("namespace", ""),
                labels.get("claim", ""),
                labels.get("request", ""),
            )
            memory_bytes, percent = use[key]
            use[key] = (memory_bytes, round(value * 1000) / 10) if name == _COMPUTE else (int(value), percent)
    return dict(use)
