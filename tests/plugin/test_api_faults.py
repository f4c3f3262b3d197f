"""A real API server behind a proxy that fails on cue."""

import threading
import time

import pytest

from dra_gpu_driver.lab.commands import wait_for


def delete_slices(plugin):
    plugin.space.kubectl(
        "delete", "resourceslices", "--wait=false", f"--field-selector=spec.nodeName={plugin.node}"
    )


@pytest.mark.parametrize("failure", ["down", 429, 503])
def test_prepare_rides_out_a_short_fault(plugin, failure):
    proxy, claim = plugin.use_proxy(), plugin.claim("c", plugin.share())
    plugin.start()

    proxy.failure = failure
    threading.Timer(0.3, setattr, (proxy, "failure", None)).start()

    assert plugin.prepare(claim)[claim.uid].devices


def test_what_happens_during_an_outage_is_published_after_it(plugin):
    proxy = plugin.use_proxy()
    plugin.start_and_publish()

    with proxy.failing("down"):
        delete_slices(plugin)
        plugin.board(1).lose()
        wait_for("the cause", lambda: "no answer from the API server" in plugin.page("/readyz")[1], 30)
        assert plugin.page("/healthz")[0] == 200

    plugin.await_taints(None, "lost")
    plugin.wait_until_ready()


def test_answers_that_are_no_objects_count_as_an_outage(plugin):
    proxy, claim = plugin.use_proxy(), plugin.claim("c", plugin.share())
    plugin.start_and_publish().prepare(claim)
    files = plugin.files()

    for answer in ((400, b'"bad gateway"'), (200, b"{}"), (200, b"[]"), (200, b"\xff"), (404, b"{}")):
        with proxy.failing(answer):
            assert "The kubelet will try again" in plugin.prepare(claim)[claim.uid].error
            time.sleep(1)

    assert plugin.wait_until_ready().files() == files


@pytest.mark.parametrize("expired", [True, False])
def test_a_watch_that_ends_is_taken_up_again(plugin, expired):
    proxy = plugin.use_proxy()
    plugin.start_and_publish()
    wait_for("both watches", lambda: sum("watch=true" in path for _, path in proxy.requests) == 2)

    proxy.end_watches(expired)
    delete_slices(plugin)
    plugin.space.kubectl("label", f"node/{plugin.node}", "dra.internal/maintenance=true")

    plugin.await_taints("maintenance", "maintenance")
    delete_slices(plugin)
    plugin.await_taints("maintenance", "maintenance")


def test_a_rotated_token_is_used_at_once(plugin):
    proxy, claim = plugin.use_proxy(), plugin.claim("c", plugin.share())
    plugin.start_and_publish()

    proxy.rotate_token()

    assert plugin.prepare(claim)[claim.uid].devices
    delete_slices(plugin)
    plugin.await_taints(None, None)
    assert "failed with 401" not in plugin.log()


def test_a_recreated_node_owns_the_slices(plugin):
    plugin.start_and_publish()

    plugin.space.kubectl("delete", f"node/{plugin.node}")
    plugin.create_node()

    uid = plugin.space.get(f"node/{plugin.node}")["metadata"]["uid"]
    wait_for(
        "the owner",
        lambda: [item["metadata"]["ownerReferences"][0]["uid"] for item in plugin.slices()] == [uid],
    )


def test_an_idle_plugin_leaves_the_api_server_alone(plugin):
    proxy = plugin.use_proxy()
    plugin.start_and_publish()
    time.sleep(2)

    proxy.requests.clear()
    time.sleep(6)

    assert proxy.requests == []
