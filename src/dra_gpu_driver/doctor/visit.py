"""Gathers what the checks need from a cluster, and asks each plugin for its own node's findings."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus

from dra_gpu_driver.doctor.cluster import ClusterFacts, check_cluster
from dra_gpu_driver.doctor.findings import Finding, Level
from dra_gpu_driver.kube.api import RESOURCE_API, Api, ApiError, minor_version
from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.cluster.pools import gather_pools, parse_slice
from dra_gpu_driver.publish.features import Placeholders, choose_layout
from dra_gpu_driver.publish.slices import Layout

_PLUGIN_PODS = {"labelSelector": "app.kubernetes.io/name=dra-gpu-driver,app.kubernetes.io/component=plugin"}
_PODS_AT_ONCE = 8


def visit_cluster(api: Api, only_node: str | None) -> Iterator[Finding]:
    version = api.get("/version")
    served = {each["groupVersion"] for group in api.get("/apis")["groups"] for each in group["versions"]}
    if RESOURCE_API.removeprefix("/apis/") not in served:
        text = f"Kubernetes {version['gitVersion']} does not serve resource.k8s.io/v1."
        yield Finding("api", Level.ERROR, text, "Upgrade to 1.34.2 or newer.")
        return
    yield Finding("api", Level.OK, f"Kubernetes {version['gitVersion']} serves resource.k8s.io/v1.")
    nodes = api.get("/api/v1/nodes")["items"]
    if only_node and only_node not in (node["metadata"]["name"] for node in nodes):
        raise ApiError(f"there is no Node {only_node}. Check --node against `kubectl get nodes`.")
    lacks_taint_rules = minor_version(version) == 34 and "resource.k8s.io/v1alpha3" not in served
    kinds = ("deviceclasses", "resourceslices", "resourceclaims")
    classes, slices, claims = (api.get(f"{RESOURCE_API}/{kind}")["items"] for kind in kinds)
    facts = ClusterFacts(
        _layout(api), lacks_taint_rules, classes, gather_pools(map(parse_slice, slices), ()), claims, nodes
    )
    yield from (each for each in check_cluster(facts) if not only_node or each.nodes in ((), (only_node,)))
    on_node = {"fieldSelector": f"spec.nodeName={only_node}"} if only_node else {}
    pods = api.get("/api/v1/pods", _PLUGIN_PODS | on_node)["items"]
    if not pods:
        fix = "Install the chart, and check its nodeSelector."
        yield Finding("plugin", Level.ERROR, "No plugin pod exists.", fix, (only_node,) if only_node else ())
    with ThreadPoolExecutor(_PODS_AT_ONCE) as threads:
        for findings in threads.map(partial(_visit_pod, api), pods):
            yield from findings


def _layout(api: Api) -> Layout | None:
    try:
        return choose_layout(api, "doctor", Placeholders.OFF)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None


def _visit_pod(api: Api, pod: Json) -> list[Finding]:
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    here = (pod["spec"].get("nodeName", name),)
    if not any("running" in each["state"] for each in pod["status"].get("containerStatuses", ())):
        fix = f"See kubectl describe pod -n {namespace} {name}, and its log."
        return [Finding("plugin", Level.ERROR, "The plugin is not running.", fix, here)]
    port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
    try:
        page = api.get(f"/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy/doctor")
    except ApiError as error:
        fix = f"Run: kubectl exec -n {namespace} {name} -- dra-gpu-driver doctor --this-node"
        return [Finding("plugin", Level.SKIPPED, f"The node is not checked: {error}", fix, here)]
    return [
        Finding(each["check"], Level(each["level"]), each["text"], each["fix"], here)
        for each in page["findings"]
    ]
