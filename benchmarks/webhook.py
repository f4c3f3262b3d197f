"""Times the webhook's reviews over HTTPS, with its process held to one core, against a lab of its own.

Latency is taken at a steady rate, from the moment that each review was due, so a stall counts against every
review that it delays. Throughput is taken with as many reviews as the connections can carry.
"""

import argparse
import asyncio
import json
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import trustme
import yaml

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from dra_gpu_driver.cli.reports import print_report
from dra_gpu_driver.lab.commands import wait_for
from dra_gpu_driver.lab.lifecycle import LabSpec, temporary_lab

from support.programs import free_port

MANIFESTS = Path(__file__).resolve().parents[1] / "deviceclasses"
CONNECTIONS = 8


def cases(cluster):
    """By name: the path and the object, which has the API server's defaults and managed fields."""

    def as_stored(item):
        flags = ("--dry-run=server", "--output=json", "--show-managed-fields")
        return json.loads(cluster.kubectl("create", "-f-", *flags, stdin=json.dumps(item)))

    def read(name):
        return [as_stored(each) for each in yaml.safe_load_all((MANIFESTS / name).read_text())]

    (hami,) = read("migration/hami.yaml")
    template, pod = read("examples/all.yaml")
    shares, _ = read("examples/compute.yaml")
    shares["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] = 4
    cluster.kubectl("create", "-f-", stdin=json.dumps(template))
    cluster.kubectl("label", "namespace", "default", "dra.internal/convert=true")
    return {
        "convert a HAMi pod of three containers": ("/mutate", hami),
        "steer a pod with an All claim": ("/mutate", pod),
        "split four shares": ("/mutate", shares),
        "validate a template": ("/validate", shares),
    }


def http_request(path, item):
    asked = {"uid": "1", "kind": {"kind": item["kind"]}, "namespace": "default", "object": item}
    body = json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": asked})
    return f"POST {path} HTTP/1.1\r\nHost: webhook\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


async def load(connect, request, seconds, rate):
    """The latency of each review. With no rate, each connection sends as fast as it is answered."""
    connections = [await connect() for _ in range(CONNECTIONS)]
    started, latencies = time.perf_counter(), []

    async def send(turn, reader, writer):
        while (due := started + turn / rate if rate else time.perf_counter()) < started + seconds:
            if due > time.perf_counter():
                await asyncio.sleep(due - time.perf_counter())
                due = time.perf_counter()  # the timer's own lateness is not the webhook's
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.partition(b"Content-Length: ")[2].split()[0]))
            latencies.append(time.perf_counter() - due)
            assert b'"allowed": true' in body, body
            assert (b'"patch"' in body) == request.startswith(b"POST /mutate"), body
            turn += CONNECTIONS
        writer.close()

    await asyncio.gather(*(send(turn, *streams) for turn, streams in enumerate(connections)))
    return latencies


@contextmanager
def webhook(cluster, core):
    authority = trustme.CA()
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    address = "127.0.0.1", free_port()
    with tempfile.NamedTemporaryFile() as pem:
        authority.issue_cert(address[0]).private_key_and_cert_chain_pem.write_to_path(pem.name)
        flags = [f"--tls-cert={pem.name}", f"--tls-key={pem.name}", "--address={}:{}".format(*address)]
        # Long enough that only the first review of a pod writes its template.
        flags += ["--keep-templates-seconds=3600", "--log-level=warning"]
        command = ["taskset", "--cpu-list", str(core), sys.executable, "-m", "dra_gpu_driver", "webhook"]
        with subprocess.Popen([*command, *flags], env=cluster.environment()) as process:
            try:
                wait_for("the webhook", lambda: is_listening(address))
                yield lambda: asyncio.open_connection(*address, ssl=context)
            finally:
                process.terminate()


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def measure(connect, request, seconds, rate):
    asyncio.run(load(connect, request, 1, rate))
    steady = asyncio.run(load(connect, request, seconds, rate))
    percentiles = statistics.quantiles(steady, n=100)
    return {
        "median_ms": round(percentiles[49] * 1000, 2),
        "p99_ms": round(percentiles[98] * 1000, 2),
        "most_per_second": round(len(asyncio.run(load(connect, request, seconds, None))) / seconds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="for each measurement")
    parser.add_argument("--rate", type=int, default=500, help="reviews a second while latency is taken")
    parser.add_argument("-o", "--output", choices=["text", "json"], default="text")
    arguments = parser.parse_args()
    *others, core = sorted(os.sched_getaffinity(0))
    with temporary_lab(LabSpec("a10x8", values=["webhook.enabled=false"])) as cluster:
        requests = {name: http_request(*case) for name, case in cases(cluster).items()}
        with webhook(cluster, core) as connect:
            os.sched_setaffinity(0, others or [core])
            rows = [
                {"review": name} | measure(connect, request, arguments.seconds, arguments.rate)
                for name, request in requests.items()
            ]
    print_report(rows, arguments.output)


if __name__ == "__main__":
    main()
