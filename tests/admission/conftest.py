"""Here `lab`, and so `space` and `uuids`, have the webhook on."""

import pytest

from support.admission import CPU_DRIVER, start_converting, webhook_lab
from support.manifests import RESOURCE_V1


@pytest.fixture(scope="module")
def lab():
    with webhook_lab("a10x2,t4,h100") as cluster:
        yield cluster


@pytest.fixture
def converting(space):
    return start_converting(space)


@pytest.fixture
def cpu_pools(space):
    """On a made-up node: the exclusive pools `wide` and `narrow`, with 4 threads and 1, and a shared one."""
    devices = [
        {
            "name": f"{pool}-numa0",
            "allowMultipleAllocations": True,
            "attributes": {
                "type": {"string": kind},
                "pool": {"string": pool},
                "threadsPerCore": {"int": threads},
            },
            "capacity": {"cpu": {"value": "8"}},
        }
        for pool, kind, threads in (
            ("wide", "exclusive", 4),
            ("narrow", "exclusive", 1),
            ("web", "shared", 4),
        )
    ]
    pool = {"name": "elsewhere", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": CPU_DRIVER, "nodeName": "elsewhere", "pool": pool, "devices": devices}
    metadata = {"name": space.name}
    space.create({"apiVersion": RESOURCE_V1, "kind": "ResourceSlice", "metadata": metadata, "spec": spec})
