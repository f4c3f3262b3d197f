"""Serves one gRPC service on a Unix socket."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from dra_gpu_driver.model.errors import DriverError

Method = Callable[[Any, grpc.ServicerContext], Message]

_MAX_PATH_BYTES = 107
_MAX_REQUEST_BYTES = 256 * 1024
_GRACE_SECONDS = 5


@contextmanager
def serving(
    socket: Path, service: ServiceDescriptor, methods: Mapping[str, Method], threads: int
) -> Iterator[None]:
    if len(os.fsencode(socket)) > _MAX_PATH_BYTES:
        raise DriverError(
            f"{socket} is too long for a Unix socket ({_MAX_PATH_BYTES} bytes). Use a shorter --kubelet-dir."
        )
    handlers = {
        method.name: grpc.unary_unary_rpc_method_handler(
            methods[method.name],
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        for method in service.methods
    }
    server = grpc.server(
        ThreadPoolExecutor(threads, service.name),
        [grpc.method_handlers_generic_handler(service.full_name, handlers)],
        options=[("grpc.max_receive_message_length", _MAX_REQUEST_BYTES)],
    )
    socket.parent.mkdir(parents=True, exist_ok=True)
    socket.unlink(missing_ok=True)
    try:
        server.add_insecure_port(f"unix:{quote(str(socket))}")
    except RuntimeError as error:
        raise DriverError(f"cannot listen on {socket}. Is its directory writable?") from error
    server.start()
    try:
        yield
    finally:
        server.stop(_GRACE_SECONDS).wait()
        socket.unlink(missing_ok=True)
