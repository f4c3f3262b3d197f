"""The limiter on a real GPU. It needs Python, gcc, pytest and the frameworks: no cluster and no download.

The first GPU must be otherwise idle, with at least 12 GiB.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
sys.path[:0] = [str(REPOSITORY / "src"), str(REPOSITORY / "tests")]

from support.containers import build_limiter, grant, lay_out  # noqa: E402

WORKLOADS = Path(__file__).with_name("workloads.py").read_text()


class Tenant:
    """A function of workloads.py in a process of its own. It holds its memory until it is stopped."""

    def __init__(self, python, workload, arguments, env):
        command = [*python, "-c", WORKLOADS, workload, json.dumps(arguments)]
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def result(self):
        for line in self.process.stdout:
            if line.startswith("result "):
                return json.loads(line.removeprefix("result "))
        pytest.fail(f"the workload ended with {self.process.wait()}")

    def stop(self):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()


class Gpu:
    def __init__(self, directory, limiter):
        self.directory = directory
        self.limiter = limiter
        self.uuid = self.query("uuid")
        self.tenants = []

    def query(self, field):
        """From outside any share."""
        command = ["nvidia-smi", "-i", "0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
        return subprocess.check_output(command, text=True).strip()

    def share(self, mib, compute=None):
        return grant(self.uuid, mib, compute)

    def environment(self, share):
        limited = {"LD_PRELOAD": str(lay_out(self.directory, self.limiter, share))} if share else {}
        return os.environ | {"CUDA_VISIBLE_DEVICES": self.uuid} | limited

    def start(self, share, workload, *arguments, **env):
        return self.start_with([sys.executable], self.environment(share) | env, workload, *arguments)

    def start_with(self, python, env, workload, *arguments):
        self.tenants.append(Tenant(python, workload, arguments, env))
        return self.tenants[-1]

    def check_side_by_side(self, start):
        """`start` takes a share's compute, or None for no share, and a workload with its arguments."""

        def run(computes, *arguments):
            tenants = [start(compute, "multiply", False, *arguments) for compute in computes]
            steps = [tenant.result() for tenant in tenants]
            for tenant in tenants:
                tenant.stop()
            return steps

        (alone,), unlimited = run([None], 1), run([None, None], 2)
        # Switching between processes takes GPU time, which counts towards a share and gets no work done.
        useful = sum(unlimited) / alone
        received = [100 * steps / alone for steps in run([25, 50], 60, 4096, 5)]

        print(f"useful: {useful:.3f}, received: {received}")
        for compute, percent in zip((25, 50), received, strict=True):
            assert compute * useful - 5 < percent < compute + 5

    def run(self, share, workload, *arguments, **env):
        tenant = self.start(share, workload, *arguments, **env)
        result = tenant.result()
        tenant.stop()
        return result


def pytest_addoption(parser):
    parser.addoption(
        "--driver-root", default="", help="For pods, if the driver is in none of the usual places."
    )


@pytest.fixture(scope="session")
def limiter(tmp_path_factory):
    return build_limiter(tmp_path_factory.mktemp("build") / "limiter.so")


@pytest.fixture
def gpu(tmp_path, limiter):
    first = Gpu(tmp_path, limiter)
    yield first
    for tenant in first.tenants:
        tenant.stop()
