"""Unmodified pynvml and cuda-bindings in a pod, with nothing of the driver but what the CDI spec gives."""

import json
import sys
import sysconfig
from pathlib import Path

from support.manifests import attribute, claim, container, pod, request

PROGRAM = """
import json, uuid, pynvml
from cuda.bindings import driver
pynvml.nvmlInit()
handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
driver.cuInit(0)
devices = range(driver.cuDeviceGetCount()[1])
print(json.dumps({
    "nvml": [pynvml.nvmlDeviceGetUUID(handle) for handle in handles],
    "cuda": [f"GPU-{uuid.UUID(bytes=driver.cuDeviceGetUuid(device)[1].bytes)}" for device in devices],
}))
"""


def test_both_see_only_the_claimed_gpu(space, uuids):
    # The image has no Python, so the pod borrows this one, and the system libraries that it needs.
    system = (
        f"/host/usr/lib/{sysconfig.get_config_var('MULTIARCH')} /host/usr/lib64 /host{sys.base_prefix}/lib"
    )
    script = f"""
        for dir in {system}; do
            ln -s $(ls -d $dir/*.so* | grep -v -e libcuda -e libnvidia) /usr/lib/
        done 2>&-
        export PYTHONHOME=/host{sys.base_prefix} PYTHONPATH=/host{sysconfig.get_path("platlib")}
        /host{Path(sys.executable).resolve()} -c "$0"
    """
    space.create(
        claim("c", request(memory="1Gi", where=f'{attribute("uuid")} == "{uuids[2]}"')),
        pod(
            "p",
            container("main", "c", volumeMounts=[{"name": "host", "mountPath": "/host", "readOnly": True}]),
            volumes=[{"name": "host", "hostPath": {"path": "/"}}],
        ),
    )
    space.view("p")

    seen = json.loads(space.kubectl("exec", "p", "--", "sh", "-c", script, PROGRAM))

    assert seen == {"nvml": [uuids[2]], "cuda": [uuids[2]]}
