"""Introduces a driver to the kubelet."""

import logging
import threading
from contextlib import AbstractContextManager
from pathlib import Path

import grpc

from dra_gpu_driver._built.dra import registration_pb2 as wire
from dra_gpu_driver.kubelet.sockets import serving

log = logging.getLogger(__name__)


class Registration:
    def __init__(self, driver: str, dra_socket: Path) -> None:
        self._info = wire.PluginInfo(
            type="DRAPlugin", name=driver, endpoint=str(dra_socket), supported_versions=["v1.DRAPlugin"]
        )
        self.accepted = threading.Event()

    def serving(self, socket: Path) -> AbstractContextManager[None]:
        """The kubelet calls as soon as it sees this socket, so the DRA socket must be served first."""
        methods = {"GetInfo": self._get_info, "NotifyRegistrationStatus": self._notify}
        return serving(socket, wire.DESCRIPTOR.services_by_name["Registration"], methods, threads=2)

    def _get_info(self, _: object, __: grpc.ServicerContext) -> wire.PluginInfo:
        return self._info

    def _notify(
        self, status: wire.RegistrationStatus, _: grpc.ServicerContext
    ) -> wire.RegistrationStatusResponse:
        if status.plugin_registered:
            log.info("registered with the kubelet")
            self.accepted.set()
        else:
            log.error("the kubelet refused the registration: %s", status.error)
            self.accepted.clear()
        return wire.RegistrationStatusResponse()
