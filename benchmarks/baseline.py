"""The least that a Python DRA driver can do: read the claim, and sync one file.

It validates nothing, keeps no record and writes no grants. Usage: baseline.py DIRECTORY
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from kubernetes import client, config

from dra_gpu_driver._built.dra import plugin_pb2 as wire

MOUNTS = [{"hostPath": f"/lib/{n}.so", "containerPath": f"/lib/{n}.so", "options": ["ro"]} for n in range(10)]

directory = Path(sys.argv[1])
config.load_kube_config()
claims = client.ResourceV1Api()


def prepare(payload, _):
    (claim,) = wire.NodePrepareResourcesRequest.FromString(payload).claims
    stored = claims.read_namespaced_resource_claim(claim.name, claim.namespace, _preload_content=False)
    (result,) = json.loads(stored.data)["status"]["allocation"]["devices"]["results"]
    draft = directory / f"{claim.uid}.tmp"
    with draft.open("w") as file:
        file.write(json.dumps({"devices": [{"name": claim.uid, "containerEdits": {"mounts": MOUNTS}}]}))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(directory / claim.uid)
    reply = wire.NodePrepareResourceResponse(devices=[wire.Device(device_name=result["device"])])
    return wire.NodePrepareResourcesResponse(claims={claim.uid: reply}).SerializeToString()


def unprepare(payload, _):
    (claim,) = wire.NodeUnprepareResourcesRequest.FromString(payload).claims
    (directory / claim.uid).unlink()
    reply = wire.NodeUnprepareResourceResponse()
    return wire.NodeUnprepareResourcesResponse(claims={claim.uid: reply}).SerializeToString()


methods = {
    "NodePrepareResources": grpc.unary_unary_rpc_method_handler(prepare),
    "NodeUnprepareResources": grpc.unary_unary_rpc_method_handler(unprepare),
}
service = wire.DESCRIPTOR.services_by_name["DRAPlugin"].full_name
server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(service, methods)])
directory.mkdir()
server.add_insecure_port(f"unix:{directory}/dra.sock")
server.start()
server.wait_for_termination()
