"""What the views make of the objects that the real webhook has changed, and of real CPU pools."""

import pytest

from dra_gpu_driver.lab.commands import wait_for

from support.admission import EXCLUSIVE, old, old_pod, sidecar, start_converting
from support.manifests import MIB, claim, container, pod, request, workload
from support.scene import fetch, gpu_json
from support.space import Space


@pytest.fixture(scope="module")
def guests(lab):
    space = Space(lab, "guests")
    lab.kubectl("create", "namespace", space.name)
    wait_for("the service account", lambda: space.get("serviceaccount/default"))
    return start_converting(space)


@pytest.fixture
def space(guests):
    """The other modules count on the scene as it was."""
    yield guests
    for kind in ("pods", "resourceclaims"):
        guests.kubectl("delete", kind, "--all")


def why(space, name):
    return gpu_json(space.cluster, "why", name, "-n", space.name)


def once_running(space, name):
    space.kubectl("wait", "--for=condition=Ready", "--timeout=180s", f"pod/{name}")
    return why(space, name)


def on_the_lab(report):
    (findings,) = (node["findings"] for node in report["nodes"] if node["node"] == "lab")
    return [(each["request"], each["cause"]) for each in findings]


def test_a_container_has_both_parts_of_its_request_and_its_cores(space):
    requests = request(count=2, memory="512Mi"), request("cores", device_class=EXCLUSIVE, cpu=3)
    space.create(claim("two", *requests), pod("two", container("main", "two/gpu", "two/cores")))

    def measured():
        report = once_running(space, "two")
        return sum(bool(row["used"]) for row in report["allocations"]) == 2 and report

    report = wait_for("live use", measured)

    assert [(row["container"], row["request"]) for row in report["allocations"]] == [
        ("main", "gpu"),
        ("main", "gpu"),
        ("main", "cores"),
    ]
    assert report["effective"] == report["reserved"]
    assert (report["reserved"]["memory_bytes"], report["reserved"]["exclusive_cores"]) == (1024 * MIB, 3)


def test_a_converted_pod_has_a_labelled_sidecar(space):
    gpus = {"nvidia.com/use-gputype": "T4"}
    early = [sidecar("proxy", gpu=1, gpumem=128, gpucores=2)]
    space.create(old_pod(old(gpu=1, gpumem=384, gpucores=5), initContainers=early, annotations=gpus))

    report = once_running(space, "old")

    assert [(row["kind"], row["reserved"]["memory_bytes"] / MIB) for row in report["allocations"]] == [
        ("sidecar", 128),
        ("app", 384),
    ]
    assert (report["effective"]["compute_percent"], report["effective"]["slots"]) == (7, 2)


def test_a_split_request_is_short_of_gpus(space):
    space.create(*workload("three", request(count=3, memory="512Mi")))

    assert on_the_lab(why(space, "three")) == [("three/gpu", "count")]


def test_a_partial_all_that_the_webhook_turns_down_is_blocked(space):
    # Only the A10 has that much free, but the T4 is large enough.
    space.create(*workload("all", request(all=True, memory="14000Mi")))

    def denied():
        report = why(space, "all")
        return "denied" in (report["scheduler_message"] or "") and report

    report = wait_for("the refusal", denied)

    assert (report["verdict"], on_the_lab(report)) == ("blocked", [("all/gpu", "all_busy")])


def test_a_pod_with_only_cores_has_no_gpu_charts(space, open_url):
    space.create(*workload("cores", request(device_class=EXCLUSIVE)))

    def text():
        return fetch(f"{open_url}workloads/{space.name}/cores").data.decode()

    page = wait_for("its allocation", lambda: "1 exclusive core" in (found := text()) and found)

    assert "GPU memory" not in page
