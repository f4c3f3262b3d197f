"""Raw JSON to and from the API server. The package's typed classes cost more to load than they give."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlencode

import urllib3
import yaml
from kubernetes.client import ApiClient, Configuration
from kubernetes.config import ConfigException, load_incluster_config, load_kube_config

from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.errors import DriverError

RESOURCE_API = "/apis/resource.k8s.io/v1"

# Beyond this, a burst of calls would spend longer on TLS handshakes than it spends waiting.
_CONNECTIONS = 8
_TIMEOUT_SECONDS = 7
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
    def __init__(self, message: str, status: int | None = None, *, names_object: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.names_object = names_object
        """If not, a 404 is about the path, as from a proxy or a server that is still starting."""


class Api:
    """Safe to share between threads. Paths are sent as they are: callers must check the names in them."""

    def __init__(self, kubeconfig: Path | None) -> None:
        self._load = partial(_load_configuration, kubeconfig)
        self._configuration = self._credentials = self._load()
        self._configuration.connection_pool_maxsize = _CONNECTIONS
        self._configuration.keep_alive = True
        self._pool = ApiClient(self._configuration).rest_client.pool_manager
        self._pool.connection_pool_kw["block"] = True
        self._headers = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": f"dra-gpu-driver/{version('dra-gpu-driver')}",
        }

    def get(self, path: str, query: Mapping[str, str] | None = None) -> Json:
        """Always the live object: nothing is cached here, and no stale read is asked for."""
        return self._call("GET", path, query)

    def find(self, path: str) -> Json | None:
        """None only if the API server itself says that there is no such object."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and error.names_object:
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

    def _call(
        self, method: str, path: str, query: Mapping[str, str] | None = None, body: Json | None = None
    ) -> Json:
        with self._translating_errors():
            reply: Json = json.loads(self._send(method, path, query, body, _TIMEOUT_SECONDS).data)
        return reply

    def _send(
        self, method: str, path: str, query: Mapping[str, str] | None, body: Json | None, read_seconds: int
    ) -> urllib3.BaseHTTPResponse:
        response = self._exchange(method, path, query, body, read_seconds)
        if response.status == HTTPStatus.UNAUTHORIZED:
            # The package reads a rotated token only once a minute, and a kubeconfig's never.
            response.drain_conn()
            with suppress(DriverError):
                self._credentials = self._load()
            response = self._exchange(method, path, query, body, read_seconds)
        if response.status >= HTTPStatus.BAD_REQUEST:
            # The body must be read in any case: only that returns the connection to the pool.
            text = response.data[:200].decode(errors="replace").strip()
            status = response.json() if response.headers.get("Content-Type") == "application/json" else {}
            raise ApiError(
                f"{method} {path} failed with {response.status}: {status.get('message', text)}",
                response.status,
                names_object="name" in (status.get("details") or {}),
            )
        return response

    def _exchange(
        self, method: str, path: str, query: Mapping[str, str] | None, body: Json | None, read_seconds: int
    ) -> urllib3.BaseHTTPResponse:
        # Asked for each time, since that is what refreshes an expiring token.
        token = self._credentials.auth_settings().get("BearerToken")
        return self._pool.urlopen(
            method,
            self._configuration.host + path + (f"?{urlencode(query)}" if query else ""),
            headers=self._headers | ({"Authorization": token["value"]} if token else {}),
            body=body and json.dumps(body),
            retries=_READ_RETRIES if method == "GET" else False,
            timeout=urllib3.Timeout(connect=_TIMEOUT_SECONDS / 2, read=read_seconds),
            pool_timeout=_TIMEOUT_SECONDS,
            preload_content=False,
        )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, json.JSONDecodeError) as error:
            cause = getattr(error, "reason", error)
            raise ApiError(f"no answer from the API server at {self._configuration.host}: {cause}") from error


def _load_configuration(kubeconfig: Path | None) -> Configuration:
    configuration = Configuration()
    in_pod = kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ
    try:
        if in_pod:
            load_incluster_config(configuration)
        else:
            load_kube_config(kubeconfig and str(kubeconfig), None, configuration, persist_config=False)
    except (ConfigException, OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        source = "the pod's service account" if in_pod else kubeconfig or "$KUBECONFIG or ~/.kube/config"
        raise DriverError(
            f"cannot read the cluster's address and credentials from {source}: {error}\n"
            "Name a working file with --kubeconfig."
        ) from error
    return configuration
