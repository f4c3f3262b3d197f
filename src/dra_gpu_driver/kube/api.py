"""Raw JSON to and from the API server. The package's typed classes cost more to load than they give."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlencode

import urllib3
import yaml
from kubernetes.client import ApiClient, Configuration
from kubernetes.config import (
    ConfigException,
    kube_config,
    load_incluster_config,
    load_kube_config,
)

from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.errors import DriverError

RESOURCE_API = "/apis/resource.k8s.io/v1"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

# Beyond this, a burst of calls would spend longer on TLS handshakes than it spends waiting.
_CONNECTIONS = 8
_TIMEOUT_SECONDS = 7
_PAGE_SIZE = 250
# A failed prepare waits a minute for its next try, so reads ride out short faults. All the tries
# together must fit into the kubelet's 45 seconds.
_READ_RETRIES = urllib3.Retry(
    total=5,
    read=2,
    backoff_factor=0.2,
    status_forcelist=(429, 500, 502, 503, 504),
    retry_after_max=3,
    raise_on_status=False,
)


class ApiError(DriverError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """Safe to share between threads. Paths are sent as they are: callers must check the names in them."""

    def __init__(self, kubeconfig: Path | None, context: str | None = None, as_user: str = "") -> None:
        self._configuration = _load_configuration(kubeconfig, context)
        self._configuration.connection_pool_maxsize = _CONNECTIONS
        self._configuration.keep_alive = True
        self._pool = ApiClient(self._configuration).rest_client.pool_manager
        self._pool.connection_pool_kw["block"] = True
        self._headers = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": f"dra-gpu-driver/{version('dra-gpu-driver')}",
        } | ({"Impersonate-User": as_user} if as_user else {})

    def get(self, path: str, query: Mapping[str, str] | None = None) -> Json:
        """Always the live object: nothing is cached here, and no stale read is asked for."""
        return self._call("GET", path, query)

    def pages(self, path: str, query: Mapping[str, str]) -> Iterator[Json]:
        """One consistent list, in parts that are small enough to hold in memory."""
        query = {**query, "limit": str(_PAGE_SIZE)}
        while True:
            page = self.get(path, query)
            token = page["metadata"].get("continue")
            yield page
            if not token:
                return
            query["continue"] = token

    def text(self, path: str, seconds: int) -> str:
        """One try, for a page that the API server fetches from a pod."""
        with self._translating_errors():
            return self._send("GET", path, None, None, seconds, retry=False).data.decode(errors="replace")

    def find(self, path: str) -> Json | None:
        try:
            return self.get(path)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def create(self, path: str, body: Json, *, dry_run: bool = False) -> Json:
        return self._call("POST", path, {"dryRun": "All"} if dry_run else None, body)

    def replace(self, path: str, body: Json) -> Json:
        return self._call("PUT", path, body=body)

    def delete(self, path: str) -> None:
        self._call("DELETE", path)

    def watch(self, path: str, query: Mapping[str, str], since: str, seconds: int) -> Iterator[Json]:
        """The events after resource version `since`. If that has expired, the error's status is 410."""
        watch = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": since}
        with self._translating_errors():
            response = self._send(
                "GET",
                path,
                {**query, **watch, "timeoutSeconds": str(seconds)},
                None,
                seconds + _TIMEOUT_SECONDS,
            )
            try:
                for line in response:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise ApiError(f"watching {path} failed: {status.get('message')}", status.get("code"))
                    yield event
            finally:
                response.close()
                response.release_conn()

    def stays_unchanged(self, path: str, query: Mapping[str, str], since: str, seconds: int) -> bool:
        """Watch a list from resource version `since`. False as soon as it changes or the watch breaks off."""
        watch = {**query, "watch": "true", "resourceVersion": since, "timeoutSeconds": str(seconds)}
        started = time.monotonic()
        with self._translating_errors():
            response = self._send("GET", path, watch, None, read_seconds=seconds + _TIMEOUT_SECONDS)
            try:
                event = response.read(1)
            finally:
                response.close()
                response.release_conn()
        return not event and time.monotonic() - started >= seconds

    def _call(
        self, method: str, path: str, query: Mapping[str, str] | None = None, body: Json | None = None
    ) -> Json:
        with self._translating_errors():
            reply: Json = json.loads(self._send(method, path, query, body, _TIMEOUT_SECONDS).data)
        return reply

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        body: Json | None,
        read_seconds: int,
        *,
        retry: bool = True,
    ) -> urllib3.BaseHTTPResponse:
        # Asked for each time, since that is what refreshes a rotated token.
        credentials = self._configuration.auth_settings().get("BearerToken")
        response = self._pool.urlopen(
            method,
            self._configuration.host + path + (f"?{urlencode(query)}" if query else ""),
            headers=self._headers | ({"Authorization": credentials["value"]} if credentials else {}),
            body=body and json.dumps(body),
            retries=_READ_RETRIES if retry and method == "GET" else False,
            timeout=urllib3.Timeout(connect=_TIMEOUT_SECONDS / 2, read=read_seconds),
            pool_timeout=_TIMEOUT_SECONDS,
            preload_content=False,
        )
        if response.status >= HTTPStatus.BAD_REQUEST:
            # The body must be read in any case: only that returns the connection to the pool.
            text = response.data[:200].decode(errors="replace").strip()
            is_status = response.headers.get("Content-Type") == "application/json"
            detail = response.json().get("message") if is_status else text
            raise ApiError(f"{method} {path} failed with {response.status}: {detail}", response.status)
        return response

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, json.JSONDecodeError) as error:
            cause = getattr(error, "reason", error)
            raise ApiError(f"no answer from the API server at {self._configuration.host}: {cause}") from error


def runs_in_pod(kubeconfig: Path | None) -> bool:
    return kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """As kubectl chooses it. Call this only once an Api has accepted the same arguments."""
    if runs_in_pod(kubeconfig):
        return _POD_NAMESPACE.read_text().strip()
    files = kube_config.KubeConfigMerger(str(kubeconfig or kube_config.KUBE_CONFIG_DEFAULT_LOCATION))
    chosen = kube_config.KubeConfigLoader(files.config, context).current_context
    return str(chosen["context"].get("namespace") or "default")


def _load_configuration(kubeconfig: Path | None, context: str | None) -> Configuration:
    configuration = Configuration()
    in_pod = runs_in_pod(kubeconfig)
    try:
        if in_pod:
            load_incluster_config(configuration)
        else:
            load_kube_config(kubeconfig and str(kubeconfig), context, configuration, persist_config=False)
    except (ConfigException, OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        source = "the pod's service account" if in_pod else kubeconfig or "$KUBECONFIG or ~/.kube/config"
        raise DriverError(
            f"cannot read the cluster's address and credentials from {source}: {error}\n"
            "Name a working file with --kubeconfig."
        ) from error
    return configuration
