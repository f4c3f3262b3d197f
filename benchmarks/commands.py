"""Times the commands from start to end, on small and large inputs."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dra_gpu_driver.built import BUILT
from dra_gpu_driver.cli.reports import print_report
from dra_gpu_driver.lab.lifecycle import LabSpec, temporary_lab

ROUNDS = 7


def median_ms(arguments, env):
    seconds = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], env=env, capture_output=True, check=True)
        seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds))


def commands(directory):
    pod = (BUILT / "migration/hami.yaml").read_text()
    (directory / "large.yaml").write_text(
        "---\n".join(pod.replace("name: hami", f"name: p{n}") for n in range(500))
    )
    yield "--version", ["--version"]
    yield "--help", ["--help"]
    yield "doctor", ["doctor"]
    yield "convert, 1 pod", ["convert", str(BUILT / "migration/hami.yaml")]
    yield "convert, 500 pods", ["convert", str(directory / "large.yaml")]
    yield "simulate, 2 GPUs", ["simulate", str(directory / "driver")]
    yield "simulate, 64 GPUs", ["simulate", "--gpus=h100x64", str(directory / "driver")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", choices=["text", "json"], default="text")
    output, started = parser.parse_args().output, time.perf_counter()
    with (
        temporary_lab(LabSpec("a10x4", cpu_pools=True)) as cluster,
        tempfile.TemporaryDirectory() as directory,
    ):
        rows = [{"command": "lab up", "ms": round(1000 * (time.perf_counter() - started))}]
        env = cluster.environment()
        rows.append({"command": "Python alone", "ms": median_ms(["-c", ""], env)})
        for name, arguments in commands(Path(directory)):
            rows.append({"command": name, "ms": median_ms(["-m", "dra_gpu_driver", *arguments], env)})
    print_report(rows, output)


if __name__ == "__main__":
    main()
