"""What the limiter adds to calls and start-up, and how closely it holds compute, on the simulated driver."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from dra_gpu_driver.cli.reports import print_report

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.containers import LIMITER_SOURCES  # noqa: E402
from support.tenants import Node, driver_environment, run  # noqa: E402

HOLDER = """
#include <stdio.h>
#include "driver.h"
int main(void) {
    address physical;
    if (cuInit(0) || cuMemCreate(&physical, 2 << 20, &(struct placement){1, 0, {ON_DEVICE, 0}}, 0))
        return 1;
    puts("1"), fflush(stdout), getchar();
}"""


def added_to_calls(node, calls):
    share = node.grant(20000)
    holder = node.compile("holder", HOLDER, f"-I{LIMITER_SOURCES}", "-lcuda")
    for processes in (1, 64):
        while len(node.clients) < processes - 1:
            node.start(node.container(share), command=[holder]).reply()
        for live in (10, 100_000):
            figures = run([calls, str(live)], node.container(share)).split()
            for call, figure in zip(
                ("a launch", "allocate and free", "the same, async"), figures, strict=True
            ):
                yield f"Added to {call}, {live} live, {processes} processes", f"{figure} ns"


def added_to_start(node, command):
    def seconds(env):
        started = time.perf_counter()
        run(command, env)
        return time.perf_counter() - started

    limited, plain = node.container(node.grant(1024)), driver_environment(node.driver_root)
    return f"{1000 * statistics.median(seconds(limited) - seconds(plain) for _ in range(200)):.2f} ms"


def compute_received(node, percents, way, measured_seconds=5):
    tenants = [node.tenant(node.grant(1024, percent)) for percent in percents]
    for seconds in (5, measured_seconds):  # the first run lets them settle
        for tenant in tenants:
            tenant.send(f"busy_percent({way}, {seconds})")
        received = [tenant.reply() for tenant in tenants]
    node.close()
    return " + ".join(f"{percent:.1f}" for percent in received) + " %"


def measure(node):
    calls = node.compile("calls", (HERE / "calls.c").read_text(), "-O2", f"-I{LIMITER_SOURCES}", "-lcuda")
    yield "Added to the start of a program without CUDA", added_to_start(node, ["/bin/true"])
    yield "Added to a start up to the first module", added_to_start(node, [calls, "0"])
    yield from added_to_calls(node, calls)
    node.close()
    for percent in (25, 50, 75):
        for name, way in (("0.1 ms kernels", "kernel, 0.1"), ("20 ms graphs", "graph, 20")):
            yield f"Compute {percent}, {name}", compute_received(node, [percent], way)
    for percents in ([25, 50], [50, 50]):
        yield (
            f"Compute {percents} side by side, 2 ms kernels",
            compute_received(node, percents, "kernel, 2", 30),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", choices=["text", "json"], default="text")
    output = parser.parse_args().output
    with tempfile.TemporaryDirectory() as directory, closing(Node(Path(directory))) as simulated:
        print_report([{"measure": name, "result": figure} for name, figure in measure(simulated)], output)
