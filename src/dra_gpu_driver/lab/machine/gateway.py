"""The way into the lab's network: a port on the machine's loopback that leads to one on the node's."""

import socket
import threading
from contextlib import suppress
from typing import NoReturn


def forward(listener: socket.socket, target: tuple[str, int]) -> NoReturn:
    """A socket stays in the network namespace where it was made, so `listener` may be of another one."""
    while True:
        outer, _ = listener.accept()
        threading.Thread(target=_connect, args=(outer, target), daemon=True).start()


def _connect(outer: socket.socket, target: tuple[str, int]) -> None:
    with suppress(OSError), outer, socket.create_connection(target) as inner:
        for end in (outer, inner):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(inner, outer), daemon=True)
        replies.start()
        _copy(outer, inner)
        replies.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
