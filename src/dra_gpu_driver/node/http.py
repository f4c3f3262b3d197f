"""/metrics, /healthz, /readyz and /doctor."""

import json
import socket
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from dra_gpu_driver.model.errors import DriverError

Probe = Callable[[], str | None]
"""Returns what is wrong, if anything."""


def start_http(
    address: tuple[str, int],
    metrics: CollectorRegistry,
    probes: Mapping[str, Probe],
    doctor: Callable[[], object],
) -> None:
    """Serve until the process ends. An empty host means every address, of both IP versions."""

    class Handler(MetricsHandler):
        registry = metrics
        timeout = 10

        def do_GET(self) -> None:
            path = urlsplit(self.path).path
            if path == "/metrics":
                super().do_GET()
            elif path == "/doctor":
                self._reply(HTTPStatus.OK, json.dumps(doctor()), "application/json")
            elif path not in probes:
                self._reply(HTTPStatus.NOT_FOUND, f"try /metrics, /doctor, {', '.join(probes)}")
            elif problem := probes[path]():
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, problem)
            else:
                self._reply(HTTPStatus.OK, "ok")

        def _reply(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    host, port = address
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    server = ThreadingHTTPServer(address, Handler, bind_and_activate=False)
    server.socket.close()
    try:
        server.socket = socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        raise DriverError(
            f"cannot listen on {host}:{port}: {error}. Choose another --http-address."
        ) from error
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
