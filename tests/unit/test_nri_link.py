import socket
import time

import pytest

from dra_gpu_driver._built.nri import api_pb2 as wire
from dra_gpu_driver._built.nri import ttrpc_pb2
from dra_gpu_driver.cpu import nri_link
from dra_gpu_driver.cpu.ttrpc import Connection, Kind, Message, encode
from dra_gpu_driver.model.errors import DriverError

SERVICE = wire.DESCRIPTOR.services_by_name["Plugin"].full_name


def join(calls, seconds_to_synchronize):
    methods = {
        "Configure": lambda _: wire.ConfigureResponse(),
        "Synchronize": lambda _: time.sleep(seconds_to_synchronize) or wire.SynchronizeResponse(),
    }
    own_end, runtime = socket.socketpair()
    with own_end, runtime:
        for number, method in enumerate(calls):
            request = ttrpc_pb2.Request(service=SERVICE, method=method).SerializeToString()
            runtime.sendall(encode(Message(Connection.PLUGIN, 2 * number + 1, Kind.REQUEST, request)))
        nri_link.Link(own_end, methods).join("test")
        return runtime.recv(1 << 16)


def test_it_registers_under_its_name():
    assert b"test" in join(["Configure", "Synchronize"], 0)


@pytest.mark.parametrize("calls", [["Configure", "Synchronize"], ["Configure"]], ids=["late", "never"])
def test_a_runtime_that_has_given_up_on_the_list_is_not_taken_for_joined(calls):
    with pytest.raises(DriverError, match="in time"):
        join(calls, 1.6)
