"""Asks the container runtime how it is set up."""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import grpc
from google.protobuf.message import Message

from dra_gpu_driver._built.cri import runtime_pb2 as wire
from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.errors import DriverError

# K3s and RKE2 first, since the machine may also have a containerd that is not Kubernetes'.
_SOCKETS = (
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "run/crio/crio.sock",
    "run/containerd/containerd.sock",
)
_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str
    config: Json


def read_runtime(host_root: Path) -> Runtime:
    socket = next(filter(Path.is_socket, (host_root / path for path in _SOCKETS)), None)
    if socket is None:
        raise DriverError("the socket of neither containerd nor CRI-O is in its usual place")
    with grpc.insecure_channel(
        f"unix:{quote(str(socket))}", [("grpc.default_authority", "localhost")]
    ) as channel:

        def call(method: str, request: Message) -> bytes:
            stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
                f"/runtime.v1.RuntimeService/{method}"
            )
            return stub(request.SerializeToString(), timeout=_TIMEOUT_SECONDS)

        try:
            version = wire.VersionResponse.FromString(call("Version", wire.VersionRequest()))
            status = wire.StatusResponse.FromString(call("Status", wire.StatusRequest(verbose=True)))
        except grpc.RpcError as error:
            raise DriverError(f"{socket} does not answer: {error.details()}") from error
    return Runtime(version.runtime_name, version.runtime_version, json.loads(status.info.get("config", "{}")))
