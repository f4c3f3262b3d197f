"""Keeps a plugin in the runtime's path for as long as one connection lasts.

Updates travel only in replies, since containerd 1.7 can deadlock on one that a plugin sends unasked. When no
reply is due, a second, short connection brings one about: each begins with the runtime's list of containers.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from dra_gpu_driver._built.nri import api_pb2 as wire
from dra_gpu_driver.cpu.nri import NriPlugin
from dra_gpu_driver.cpu.nri_link import Methods, joined
from dra_gpu_driver.model.cpus import CPU_DRIVER_NAME
from dra_gpu_driver.model.errors import DriverError

log = logging.getLogger(__name__)

_EVENTS = (wire.CREATE_CONTAINER, wire.POST_START_CONTAINER, wire.UPDATE_CONTAINER, wire.STOP_CONTAINER)
_CHECK_SECONDS = 2
# The runtime drops a reply if it sees the connection's end first.
_LINGER_SECONDS = 0.25


class NriSession:
    def __init__(self, socket: Path, plugin: NriPlugin) -> None:
        self._socket = socket
        self._plugin = plugin
        self._lock = threading.Lock()
        self._has_ended = False

    def run(self, on_joined: Callable[[], None], is_done: Callable[[], bool]) -> None:
        """`on_joined` must start `keep_repairing` in a thread. A lost connection raises DriverError."""
        plugin = self._plugin
        own = {
            "CreateContainer": plugin.create,
            "UpdateContainer": plugin.update,
            "StopContainer": plugin.stop,
        }
        try:
            with joined(self._socket, CPU_DRIVER_NAME, self._methods(_EVENTS, own)) as link:
                # For what started between the runtime's list and its first event.
                plugin.wants_synchronizing.set()
                on_joined()
                while not is_done():
                    link.answer_calls()
        finally:
            self._has_ended = True

    def keep_repairing(self) -> None:
        wanted = self._plugin.wants_synchronizing
        while not self._has_ended:
            if wanted.is_set():
                wanted.clear()
                self._synchronize()
            elif not wanted.wait(_CHECK_SECONDS):
                with self._lock:
                    self._plugin.look_for_rebuilt_records()

    def _synchronize(self) -> None:
        # No events at all would mean every event.
        methods = self._methods((wire.POST_START_CONTAINER,), {})
        try:
            with joined(self._socket, f"{CPU_DRIVER_NAME}-repair", methods) as link:
                until = time.monotonic() + _LINGER_SECONDS
                while (remaining := until - time.monotonic()) > 0:
                    link.answer_calls(remaining)
        except DriverError as error:
            log.debug("cannot put containers right yet: %s", error)
            with self._lock:
                self._plugin.doubt_last_synchronization()
            time.sleep(_LINGER_SECONDS)

    def _methods(self, events: tuple[int, ...], own: Methods) -> Methods:
        methods: Methods = {
            "Configure": lambda _: wire.ConfigureResponse(events=sum(1 << event - 1 for event in events)),
            "Synchronize": self._plugin.synchronize,
            "PostStartContainer": self._plugin.after_start,
            "StateChange": self._plugin.after_start,
            "Shutdown": lambda _: wire.Empty(),
            **own,
        }
        return {name: partial(self._in_turn, method) for name, method in methods.items()}

    def _in_turn(self, method: Callable[[Any], Message], request: Message) -> Message:
        with self._lock:
            return method(request)
