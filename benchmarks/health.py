"""Times a GPU's fault on its way to each place where it shows, and what watching costs an idle node."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from dra_gpu_driver._built.dra import health_pb2
from dra_gpu_driver.cli.reports import print_report
from dra_gpu_driver.kube.api import RESOURCE_API, Api
from dra_gpu_driver.lab.commands import wait_for
from dra_gpu_driver.lab.lifecycle import LabSpec, temporary_lab
from dra_gpu_driver.lab.simulator.condition import Board
from dra_gpu_driver.lab.simulator.driver_root import assemble, write_driver_root
from dra_gpu_driver.lab.simulator.profiles import parse_gpu_list
from dra_gpu_driver.model.devices import DRIVER_NAME

NODE, ADDRESS = "bench", "127.0.0.1:18080"
SLICE = f"{RESOURCE_API}/resourceslices/{NODE}-{DRIVER_NAME}-0"
IDLE_SECONDS = 30


def places(api, stream, uuid):
    """For each, whether it shows the GPU as sick."""

    def in_stream():
        devices = health_pb2.NodeWatchResourcesResponse.FromString(next(stream)).devices
        return any(
            each.health == health_pb2.UNHEALTHY for each in devices if each.device.device_name == uuid.lower()
        )

    events = {"fieldSelector": "reason=GPUUnhealthy"}
    return {
        "health_stream": in_stream,
        "taint": lambda: any(
            "taints" in each for each in api.get(SLICE)["spec"]["devices"] if each["name"] == uuid.lower()
        ),
        "event": lambda: any(uuid in each["message"] for each in api.get("/api/v1/events", events)["items"]),
        "metric": lambda: (
            f'healthy{{uuid="{uuid}"}} 0'
            in urllib.request.urlopen(f"http://{ADDRESS}/metrics").read().decode()
        ),
    }


def seen_at(shows):
    while not shows():
        time.sleep(0.02)
    return time.perf_counter()


def cpu_seconds(pid):
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def measure(cluster, directory):
    api, gpus = Api(cluster.directory.kubeconfig), assemble(parse_gpu_list("h100x8"), seed=NODE)
    api.create("/api/v1/nodes", {"metadata": {"name": NODE}})
    write_driver_root(root := directory / "driver", gpus)
    command = [
        *(
            sys.executable,
            "-m",
            "dra_gpu_driver",
            "plugin",
            f"--node-name={NODE}",
            f"--http-address={ADDRESS}",
        ),
        *(
            f"--kubelet-dir={directory}",
            f"--cdi-dir={directory}/cdi",
            f"--driver-root={root}",
            f"--sysfs-root={root}/sys",
        ),
    ]
    with subprocess.Popen(command, env=cluster.environment(), stderr=subprocess.DEVNULL) as plugin:
        wait_for("the slice", lambda: api.find(SLICE))
        channel = grpc.insecure_channel(f"unix:{directory}/plugins/{DRIVER_NAME}/dra.sock")
        stream = channel.unary_stream("/v1alpha1.DRAResourceHealth/NodeWatchResources")(b"")
        time.sleep(2)
        before = cpu_seconds(plugin.pid)
        time.sleep(IDLE_SECONDS)
        idle_percent = 100 * (cpu_seconds(plugin.pid) - before) / IDLE_SECONDS
        worst = defaultdict(lambda: defaultdict(int))
        for gpu in gpus:
            time.sleep(1 + random.random())
            board, checks, started = (
                Board(root, gpu.minor),
                places(api, stream, gpu.uuid),
                time.perf_counter(),
            )
            fault, inject = (("XID", lambda board=board: board.raise_xid(61)), ("Lost GPU", board.lose))[
                gpu.minor % 2
            ]
            inject()
            with ThreadPoolExecutor() as threads:
                for place, at in zip(checks, threads.map(seen_at, checks.values()), strict=True):
                    worst[fault][f"{place}_ms"] = max(
                        worst[fault][f"{place}_ms"], round(1000 * (at - started))
                    )
        channel.close()
        plugin.terminate()
    return [{"fault": fault, **times} for fault, times in worst.items()], idle_percent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", choices=["text", "json"], default="text")
    output = parser.parse_args().output
    os.environ["no_proxy"] = "127.0.0.1"
    with temporary_lab(LabSpec("t4", plugin=False)) as cluster, tempfile.TemporaryDirectory() as directory:
        rows, idle_percent = measure(cluster, Path(directory))
    print_report([row | {"idle_percent_of_a_core": round(idle_percent, 3)} for row in rows], output)


if __name__ == "__main__":
    main()
