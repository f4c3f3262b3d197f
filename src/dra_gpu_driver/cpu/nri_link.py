"""One connection to the runtime's NRI socket: registers, then answers its calls in turn."""

import logging
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Protobuf
from google.protobuf.message_factory import GetMessageClass

from dra_gpu_driver._built.nri import api_pb2 as wire
from dra_gpu_driver._built.nri import ttrpc_pb2
from dra_gpu_driver.cpu.ttrpc import Connection, Decoder, FramingError, Kind, Message, encode
from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME
from dra_gpu_driver.model.errors import DriverError

log = logging.getLogger(__name__)

Methods = Mapping[str, Callable[[Any], Protobuf]]

_PLUGIN, _RUNTIME = (wire.DESCRIPTOR.services_by_name[name] for name in ("Plugin", "Runtime"))
_IDLE_SECONDS = 2
_FAILED_PRECONDITION, _UNIMPLEMENTED = 9, 12


def serve(path: Path, methods: Methods, is_done: Callable[[], bool]) -> None:
    """Until `is_done`, which is asked between calls. Raises DriverError when the connection fails or ends."""
    registration = wire.RegisterPluginRequest(
        plugin_name=CPU_DRIVER_NAME, plugin_idx="10"
    ).SerializeToString()
    call = ttrpc_pb2.Request(service=_RUNTIME.full_name, method="RegisterPlugin", payload=registration)
    decoder = Decoder()
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(_IDLE_SECONDS)
            link.connect(str(path))
            link.sendall(encode(Message(Connection.RUNTIME, 1, Kind.REQUEST, call.SerializeToString())))
            while not is_done():
                try:
                    data = link.recv(1 << 16)
                except TimeoutError:
                    continue
                if not data:
                    raise DriverError("the runtime closed the connection")
                for message in decoder.feed(data):
                    link.sendall(_reply_to(message, methods))
    except (OSError, FramingError, DecodeError) as error:
        raise DriverError(str(error)) from error


def _reply_to(message: Message, methods: Methods) -> bytes:
    if message.kind == Kind.REQUEST:
        reply = _answer(ttrpc_pb2.Request.FromString(message.body), methods)
        return encode(message._replace(kind=Kind.RESPONSE, body=reply.SerializeToString()))
    if (status := ttrpc_pb2.Response.FromString(message.body).status).code:
        raise DriverError(f"the runtime refused the plugin: {status.message}")
    return b""


def _answer(request: ttrpc_pb2.Request, methods: Methods) -> ttrpc_pb2.Response:
    if request.service != _PLUGIN.full_name or request.method not in methods:
        return ttrpc_pb2.Response(status=ttrpc_pb2.Status(code=_UNIMPLEMENTED, message=request.method))
    argument = GetMessageClass(_PLUGIN.methods_by_name[request.method].input_type).FromString(request.payload)
    try:
        return ttrpc_pb2.Response(payload=methods[request.method](argument).SerializeToString())
    except DriverError as error:
        log.warning("refused a container: %s", error)
        return ttrpc_pb2.Response(status=ttrpc_pb2.Status(code=_FAILED_PRECONDITION, message=str(error)))
