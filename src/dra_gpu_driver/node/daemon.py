"""Wires the node's parts together, and starts them in the order that the kubelet needs."""

import fcntl
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dra_gpu_driver.hardware.discovery import discover
from dra_gpu_driver.hardware.driver_root import DriverRoot
from dra_gpu_driver.kube.api import Api
from dra_gpu_driver.kube.claims import ClaimReader
from dra_gpu_driver.kube.events import warn_on_node
from dra_gpu_driver.kubelet.dra import DraService
from dra_gpu_driver.kubelet.registration import Registration
from dra_gpu_driver.model.devices import DRIVER_NAME
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.inventory import Inventory
from dra_gpu_driver.node.http import start_http
from dra_gpu_driver.node.metrics import Metrics
from dra_gpu_driver.node.settings import Settings
from dra_gpu_driver.prepare.preparer import Preparer
from dra_gpu_driver.prepare.store import ClaimStore
from dra_gpu_driver.publish.publisher import Publisher

log = logging.getLogger(__name__)

_REDISCOVERY_SECONDS = 5
# The kubelet looks for new plugins once a second. If it is down, publishing goes ahead without it.
_REGISTRATION_WAIT_SECONDS = 3


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api = Api(settings.kubeconfig)
        self._metrics = metrics = Metrics()
        store = ClaimStore(settings.plugin_dir / "claims", settings.cdi_dir)
        self._preparer = Preparer(
            ClaimReader(self._api, DRIVER_NAME), store, settings.node_name, settings.slots
        )
        self._service = DraService(self._preparer, settings.node_name, metrics.observe_claim)
        self._registration = Registration(DRIVER_NAME, settings.dra_socket)
        self._publisher = publisher = Publisher(
            self._api, settings.node_name, settings.slots, settings.placeholders, metrics.count_slice_write
        )
        self._inventory = Inventory()
        self._hardware_problem: str | None = None
        self._stop = threading.Event()
        self._crashed = False
        metrics.gpus.set_function(lambda: len(self._inventory.gpus))
        metrics.sharing.set_function(lambda: bool(publisher.layout and publisher.layout.sharing))
        metrics.ready.set_function(lambda: self._readiness() is None)
        metrics.prepared.set_function(store.count)

    def run(self) -> None:
        """Until SIGTERM or SIGINT. The slices stay, so that a restart does not disturb the scheduler."""
        settings = self._settings
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stop.set())
        with _sole_use_of(settings.plugin_dir):
            self._look_for_gpus()
            # Also on a node without GPUs: pods whose claims were prepared earlier must be able to end.
            with (
                self._service.serving(settings.dra_socket),
                self._registration.serving(settings.registration_socket),
            ):
                if settings.http_address:
                    probes = {"/healthz": self._liveness, "/readyz": self._readiness}
                    start_http(settings.http_address, self._metrics.registry, probes)
                threading.Thread(target=self._offer_gpus, name="publisher", daemon=True).start()
                self._stop.wait()
        if self._crashed:
            raise DriverError("stopped by the fault that is logged above")

    def _offer_gpus(self) -> None:
        try:
            self._idle_until_there_are_gpus()
            # A pod that is placed before the kubelet knows the driver waits a minute for its next try.
            self._registration.accepted.wait(_REGISTRATION_WAIT_SECONDS)
            self._publisher.keep_published(self._inventory.gpus)
        except Exception:
            log.exception("cannot keep the GPUs published")
            self._crashed = True
            self._stop.set()

    def _idle_until_there_are_gpus(self) -> None:
        withdrawn = False
        reported: str | None = ""
        while not self._inventory.gpus:
            if self._hardware_problem != reported:
                reported = self._hardware_problem
                if reported:
                    warn_on_node(self._api, self._settings.node_name, "GPUsUnusable", reported)
                else:
                    log.info("this node has no GPU to offer; idle until one appears")
            withdrawn = withdrawn or self._publisher.withdraw()
            time.sleep(_REDISCOVERY_SECONDS)
            self._look_for_gpus()

    def _look_for_gpus(self) -> None:
        settings = self._settings
        try:
            inventory = discover(DriverRoot(settings.driver_root, settings.host_root), settings.sysfs_root)
        except DriverError as error:
            self._hardware_problem = f"The node's GPUs cannot be offered: {error}"
            return
        if inventory.gpus:
            self._preparer.use(inventory)
        self._inventory, self._hardware_problem = inventory, None

    def _liveness(self) -> str | None:
        """Only what a restart would cure."""
        for socket in (self._settings.dra_socket, self._settings.registration_socket):
            if not socket.is_socket():
                return f"{socket} is gone"
        return None

    def _readiness(self) -> str | None:
        if not self._inventory.gpus:
            return self._hardware_problem
        if not self._registration.accepted.is_set():
            return (
                f"the kubelet has not registered the driver. Is {self._settings.kubelet_dir} its directory?"
            )
        return self._publisher.problem


@contextmanager
def _sole_use_of(plugin_dir: Path) -> Iterator[None]:
    """A second plugin would take over the sockets, and race this one for the claims' files."""
    plugin_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
    with (plugin_dir / "plugin.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DriverError(f"another plugin is using {plugin_dir}. Stop it first.") from None
        yield
