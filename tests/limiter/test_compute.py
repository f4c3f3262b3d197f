"""The ceiling must hold on any machine. The floors here are loose; benchmarks/ has the accuracy."""

import struct
import sys
import time

import pytest

from support.containers import ledger_path
from support.tenants import CLIENT

OWN_PID_NAMESPACE = ("unshare", "--user", "--pid", "--kill-child")


def held_to(percent, measured):
    return percent * 0.6 < measured < percent + 5


# Guards against Project-HAMi/HAMi#1445.
@pytest.mark.parametrize(
    ("way", "milliseconds"),
    [
        ("kernel", 0.2),
        ("kernel", 30),
        ("cooperative", 2),
        ("configured", 2),
        ("graph", 8),
        ("synchronized", 2),
        ("two_streams", 4),
        ("beside_empty_kernels", 40),
        ("with_scratch_contexts", 4),
    ],
)
@pytest.mark.parametrize("per_thread", ["", "1"], ids=["legacy stream", "per-thread stream"])
def test_every_way_of_launching_is_held_to_the_share(node, way, milliseconds, per_thread):
    env = {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"} if per_thread else {}
    tenant = node.tenant(node.grant(1024, compute=25), **env)

    assert held_to(25, tenant(f"busy_percent({way}, {milliseconds}, 1.5)"))


@pytest.mark.parametrize("computes", [[None], [100], [60, 40], [10, None]], ids=str)
def test_without_a_ceiling_a_launch_never_waits(node, computes):
    tenant = node.tenant(*(node.grant(1024, compute) for compute in computes))

    # An hour of work is queued at once.
    assert tenant("len([launch() for launch in [kernel(3600)] * 1000])") == 1000


def test_shares_of_one_gpu_add(node):
    assert held_to(50, node.tenant(node.grant(1024, 10), node.grant(1024, 40))("busy_percent(kernel, 2, 2)"))


def test_the_processes_of_a_share_have_one_ceiling(node):
    share = node.grant(2048, compute=30)
    tenants = [node.tenant(share) for _ in range(3)]

    for tenant in tenants:
        tenant.send("busy_percent(kernel, 2, 4) and busy_percent(kernel, 2, 6)")

    assert held_to(30, sum(tenant.reply() for tenant in tenants))


@pytest.mark.parametrize("launcher", [(), OWN_PID_NAMESPACE], ids=["on the host", "in a container"])
def test_time_that_a_neighbour_takes_is_not_charged(node, launcher):
    """So small a share is missing from NVML's samples in many a second."""
    env = node.container(node.grant(1024, compute=15))
    tenant, neighbour = node.start(env, command=(*launcher, sys.executable, CLIENT)).using(), node.outsider()
    neighbour.send("busy_percent(synchronized, 16, 600)")
    tenant("busy_percent(synchronized, 8, 10)")

    assert held_to(15, tenant("busy_percent(synchronized, 8, 12)"))


@pytest.mark.parametrize("is_sibling", [False, True], ids=["of another share", "of the same share"])
def test_a_light_neighbour_does_not_lift_the_ceiling(node, is_sibling):
    """NVML puts the share's work down to whoever ran last, which is mostly the neighbour."""
    share = node.grant(1024, compute=25)
    tenant, neighbour = node.tenant(share), node.tenant(share) if is_sibling else node.outsider()
    neighbour.send("[(run(), time.sleep(0.002)) for run in [synchronized(0.02)] * 100_000]")
    tenant("busy_percent(synchronized, 4, 5)")

    assert held_to(25, tenant("busy_percent(synchronized, 4, 6)"))


@pytest.mark.parametrize("neighbours", [0, 1])
def test_idle_time_is_not_saved_up(node, neighbours):
    for _ in range(neighbours):
        node.outsider()
    tenant = node.tenant(node.grant(1024, compute=25))
    tenant("synchronized(1)(), time.sleep(2)")

    assert held_to(25, tenant("busy_percent(kernel, 2, 1)"))


def test_a_kernel_that_never_ends_does_not_block_launches(node):
    tenant = node.tenant(node.grant(1024, compute=25))

    assert tenant("len([launch() for launch in [kernel(3_600_000)] + [kernel(0)] * 3])") == 4


def test_throttling_goes_on_in_a_new_context(node):
    tenant = node.tenant(node.grant(1024, compute=25))
    tenant("busy_percent(kernel, 2, 0.2), kernel(2)(), ok(cu.cuDevicePrimaryCtxRelease(0)), use()")

    assert held_to(25, tenant("busy_percent(kernel, 2, 1.5)"))


def owed_seconds(node, share):
    (next_turn_ns,) = struct.unpack_from("<Q", ledger_path(node.directory, share).read_bytes(), 8)
    return (next_turn_ns - time.monotonic_ns()) / 1e9


def test_time_that_the_launch_call_takes_on_the_host_is_not_charged(node):
    share = node.grant(1024, compute=10)

    node.tenant(share)("kernel(0.01, host_ms=500)(), cu.cuCtxSynchronize()")

    assert owed_seconds(node, share) < 1  # it would be 4.5


def test_blocking_launches_are_charged(node):
    tenant = node.tenant(node.grant(1024, compute=25), CUDA_LAUNCH_BLOCKING="1")

    assert held_to(25, tenant("busy_percent(kernel, 2, 1.5)"))


def test_a_process_that_exits_without_synchronizing_still_pays(node):
    share = node.grant(1024, compute=1)
    tenant = node.tenant(share)

    tenant("kernel(200)(), time.sleep(0.3)")
    tenant.process.communicate()

    assert 10 < owed_seconds(node, share) < 21


def test_many_short_kernels_do_not_let_long_ones_queue_up(node):
    tenant = node.tenant(node.grant(1024, compute=25))
    tenant("busy_percent(kernel, 0.01, 0.2)")

    assert held_to(25, tenant("busy_percent(kernel, 20, 2)"))
