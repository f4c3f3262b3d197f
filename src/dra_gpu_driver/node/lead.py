"""In an upgrade two plugins serve the kubelet. The older leads: it alone publishes, repairs and kills."""

import fcntl
import secrets
import time
from contextlib import suppress
from pathlib import Path

from dra_gpu_driver.kubelet.sockets import is_abandoned

# Far longer than a socket is ever bound but not yet listening.
_SETTLED_SECONDS = 5


class Lead:
    """Once taken, it is held until the process ends."""

    def __init__(self, plugin_dir: Path) -> None:
        plugin_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
        self._lock = (plugin_dir / "plugin.lock").open("a")
        self.is_ours = False
        with suppress(BlockingIOError):
            self._take(fcntl.LOCK_NB)
        self.socket_suffix = "" if self.is_ours else f"-{secrets.token_hex(3)}"
        """The kubelet needs another endpoint for each instance."""

    def wait(self) -> None:
        self._take(0)

    def _take(self, flags: int) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_EX | flags)
        self.is_ours = True


def remove_abandoned_sockets(pattern: Path, own: Path) -> None:
    """`own` is not probed: accepting that connection would be much of what an idle plugin does."""
    for socket in set(pattern.parent.glob(pattern.name)) - {own}:
        with suppress(OSError):
            if time.time() - socket.stat().st_mtime > _SETTLED_SECONDS and is_abandoned(socket):
                socket.unlink()
