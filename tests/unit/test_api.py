"""Faults that a real API server cannot be made to have on cue, from a small server of the test's own."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dra_gpu_driver.kube.api import Api, ApiError

from support.kubeconfig import write_kubeconfig


@pytest.fixture
def statuses():
    """What the server answers next, in plain text as a proxy would; then 200."""
    return []


@pytest.fixture
def api(tmp_path, statuses):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            status, body = (statuses.pop(0), b"try later") if statuses else (200, b'{"fine": true}')
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_DELETE = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Api(write_kubeconfig(tmp_path / "kubeconfig", f"http://127.0.0.1:{server.server_port}"))
        server.shutdown()


def test_a_read_rides_out_short_faults(api, statuses):
    statuses += [429, 503, 502]

    assert api.get("/") == {"fine": True}


def test_errors_use_up_no_connections(api, statuses):
    statuses += [429] * 20

    for _ in range(20):
        with pytest.raises(ApiError, match="failed with 429: try later"):
            api.delete("/")

    assert api.get("/") == {"fine": True}
