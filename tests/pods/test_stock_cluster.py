"""With the alpha gates off, as most clusters have them."""

import pytest

from support.examples import EXAMPLES, EXPECTED, WHOLE, run_example
from support.manifests import request, workload
from support.space import PLUGIN, metric, new_space, plugin_page, slices

NEED_A_GATE = {"share", "extended-resource"}
BECOME_WHOLE = {"compute", "shared-claim"}


@pytest.fixture
def space(stock_lab):
    with new_space(stock_lab) as created:
        yield created


def test_whole_gpus_are_published_once_with_no_placeholders(stock_lab):
    (published,) = slices(stock_lab)

    assert [device["capacity"] for device in published["spec"]["devices"]] == [
        {"memory": {"value": f"{mib}Mi"}} for mib in (22588, 22588, 14910, 81079)
    ]
    assert published["metadata"]["generation"] == 1
    assert metric(plugin_page(stock_lab, "/metrics"), "dra_gpu_sharing_enabled") == 0


def test_the_log_and_an_event_name_the_gate(stock_lab):
    assert "DRAConsumableCapacity" in stock_lab.kubectl("logs", *PLUGIN)
    assert stock_lab.kubectl("describe", "node/lab").count("feature gate DRAConsumableCapacity") == 1


@pytest.mark.parametrize("name", sorted(set(EXAMPLES) - NEED_A_GATE))
def test_example(space, name):
    expected = [(minors, WHOLE if name in BECOME_WHOLE else limits) for minors, limits in EXPECTED[name]]

    assert run_example(space, name) == expected


def test_all_waits_for_a_free_node_while_admin_access_does_not(space):
    space.run(*workload("tenant", request()))

    space.create(*workload("all", request(all=True)))

    assert "cannot allocate all claims" in space.event("all", "FailedScheduling")
    assert len(space.run(*workload("admin", request(all=True, admin=True))).gpus) == 4
    space.kubectl("delete", "pod/tenant")
    assert len(space.view("all").gpus) == 4
