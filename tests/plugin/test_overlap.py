"""An old and a new plugin on one node."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_gpu_driver.lab.commands import wait_for


def test_either_serves_any_claim_and_the_new_one_takes_over(plugin):
    first, second = (plugin.claim(name, plugin.share()) for name in "ab")
    old = plugin.start_and_publish()
    reply = old.prepare(first)
    new = old.start_beside("--slots=4").wait_until_ready()

    assert new.dra_socket != old.dra_socket
    assert new.prepare(first) == reply
    assert new.prepare(second) == old.prepare(second)
    assert old.unprepare(second) == {second.uid: ""}
    time.sleep(1)
    assert old.slices()[0]["spec"]["pool"]["generation"] == 1

    old.kill()

    wait_for(
        "the new slices", lambda: {d["capacity"]["slots"]["value"] for d in new.devices().values()} == {"4"}
    )
    wait_for(
        "the old sockets to go", lambda: not (old.dra_socket.exists() or old.registration_socket.exists()), 30
    )
    assert new.metric("dra_gpu_prepared_claims") == 1
    assert new.start_beside().unprepare(first) == {first.uid: ""}
    assert new.files() == []


def test_together_they_never_overcommit(plugin):
    claims = [plugin.claim(f"c{number}", plugin.share(memory="5Gi")) for number in range(12)]
    plugins = plugin.start(), plugin.start_beside()

    with ThreadPoolExecutor(len(claims)) as threads:
        replies = list(
            threads.map(lambda n: plugins[n % 2].prepare(claims[n])[claims[n].uid], range(len(claims)))
        )

    assert sum(bool(reply.devices) for reply in replies) == len(list(plugin.claims_dir.iterdir())) == 4
    winner = next(claim for claim, reply in zip(claims, replies, strict=True) if reply.devices)
    loser = next(claim for claim, reply in zip(claims, replies, strict=True) if reply.error)
    plugins[0].unprepare(winner)
    assert plugins[1].prepare(loser)[loser.uid].devices


@pytest.mark.parametrize(("flag", "cause"), [("--driver-root=/nowhere", "no NVIDIA driver"), (None, "403")])
def test_a_new_plugin_that_cannot_work_leaves_the_kubelet_to_the_old_one(plugin, flag, cause):
    sockets = list(plugin.start().registration_socket.parent.iterdir())
    twin = plugin.beside()
    twin.use_proxy().failure = None if flag else 403

    twin.start(*filter(None, [flag]), register=False)

    wait_for("the cause", lambda: cause in twin.page("/readyz")[1], 30)
    time.sleep(1)
    assert list(plugin.registration_socket.parent.iterdir()) == sockets


def test_what_a_release_without_the_lock_has_prepared_is_counted(plugin):
    early, held, late = (
        plugin.claim(name, plugin.share(memory=size))
        for name, size in (("a", "1Gi"), ("b", "15Gi"), ("c", "15Gi"))
    )
    new = plugin.start().start_beside()
    new.prepare(early)
    lock = plugin.claims_dir.with_name("claims.lock")
    mark = lock.read_bytes()

    plugin.prepare(held)
    lock.write_bytes(mark)

    assert f"{plugin.node}/b" in new.prepare(late)[late.uid].error


def test_the_new_limiter_is_installed_beside_the_one_that_containers_have_open(plugin):
    limiter = plugin.start().claims_dir.with_name("limiter") / "limiter.so"
    current = limiter.read_bytes()
    limiter.unlink()
    limiter.write_bytes(b"an earlier release's")

    with limiter.open("rb") as mounted:
        plugin.start_beside()
        plugin.stop()
        wait_for("the new limiter", lambda: limiter.read_bytes() == current, 30)
        assert mounted.read() == b"an earlier release's"


def test_a_plugin_that_is_told_to_stop_as_it_takes_the_lead_stops(plugin):
    plugin.start()
    for _ in range(3):
        twin = plugin.start_beside()
        plugin.stop()
        assert twin.stop() == 0
        plugin.start()
