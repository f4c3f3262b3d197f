"""A GPU is never promised twice, whatever the scheduler believes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.manifests import request, result, workload


def error_of(plugin, claim):
    return plugin.prepare(claim)[claim.uid].error


def test_what_does_not_fit_beside_a_live_share_names_the_holder_and_then_succeeds(plugin):
    whole = result(plugin.gpus[0].uuid.lower(), plugin.node)
    holder = plugin.claim("holder", plugin.share(memory="16Gi", compute=60))
    too_much = [
        plugin.claim("memory", plugin.share(memory="6205Mi")),
        plugin.claim("compute", plugin.share(compute=41)),
        plugin.claim("whole", whole),
    ]
    fitting = [
        plugin.claim("elsewhere", plugin.share(1, memory="20Gi")),
        plugin.claim("admin", whole | {"adminAccess": True}, requests=[request(admin=True)]),
    ]
    assert error_of(plugin.start(), holder) == ""
    plugin.start()

    for reply in plugin.prepare(*too_much).values():
        assert f"claims are prepared: {plugin.node}/holder. " in reply.error
    assert [reply.error for reply in plugin.prepare(*fitting).values()] == ["", ""]
    assert error_of(plugin, plugin.claim("rest", plugin.share(memory="6204Mi", compute=40))) == ""
    assert plugin.metric('dra_gpu_claim_errors_total{operation="prepare",reason="still_held"}') == 3
    assert not any(claim.uid in str(path) for claim in too_much for path in plugin.files())

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(error_of, plugin, too_much[0])
        time.sleep(0.5)
        plugin.unprepare(holder)
        assert waiting.result() == ""


def test_fewer_slots_strand_no_claim_that_was_allocated_and_admit_no_new_one(plugin):
    plugin.install("a10")
    claims = [plugin.claim(name, plugin.share()) for name in "abc"]
    plugin.start_and_publish().prepare(*claims[:2])

    plugin.start_and_publish("--slots=2")

    assert error_of(plugin, claims[2]) == ""
    claim, pod = workload("new", request(memory="1Gi"))
    pod["spec"] |= {
        "nodeSelector": {"kubernetes.io/hostname": plugin.node},
        "tolerations": [{"operator": "Exists"}],
    }
    plugin.space.create(claim, pod)
    assert "cannot allocate all claims" in plugin.space.event("new", "FailedScheduling")


@pytest.mark.parametrize(("gpus", "is_placed"), [("a10", False), ("a10x2", True)])
def test_a_gpu_that_was_given_whole_before_sharing_came_on_takes_no_share(plugin, gpus, is_placed):
    plugin.install(gpus)
    plugin.claim("earlier", result(plugin.gpus[0].uuid.lower(), plugin.node))
    plugin.start_and_publish()
    claim, pod = workload("new", request(memory="1Gi"))
    pod["spec"] |= {
        "nodeSelector": {"kubernetes.io/hostname": plugin.node},
        "tolerations": [{"operator": "Exists"}],
    }

    plugin.space.create(claim, pod)

    if is_placed:
        assert plugin.space.results("new")[0]["device"] == plugin.gpus[1].uuid.lower()
    else:
        assert "cannot allocate all claims" in plugin.space.event("new", "FailedScheduling")
