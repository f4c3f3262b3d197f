"""Wires the node's parts together, and starts them in the order that the kubelet needs."""

import fcntl
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dra_gpu_driver.hardware.discovery import Discovery
from dra_gpu_driver.kube.api import Api
from dra_gpu_driver.kube.claims import ClaimReader
from dra_gpu_driver.kube.events import Events
from dra_gpu_driver.kubelet.dra import DraService
from dra_gpu_driver.kubelet.registration import Registration
from dra_gpu_driver.limiter.layout import LIBRARY
from dra_gpu_driver.model.claims import ClaimRef
from dra_gpu_driver.model.devices import DRIVER_NAME
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.inventory import Inventory
from dra_gpu_driver.node.holders import Holders
from dra_gpu_driver.node.http import start_http
from dra_gpu_driver.node.metrics import Metrics
from dra_gpu_driver.node.settings import Settings
from dra_gpu_driver.node.usage_metrics import UsageCollector
from dra_gpu_driver.node.watchdog import ROUND_SECONDS, Watchdog
from dra_gpu_driver.prepare.preparer import Preparer
from dra_gpu_driver.prepare.store import ClaimStore
from dra_gpu_driver.publish.publisher import Publisher

log = logging.getLogger(__name__)

_HARDWARE_CHECK_SECONDS = 5
# The kubelet looks for new plugins once a second. If it is down, publishing goes ahead without it.
_REGISTRATION_WAIT_SECONDS = 3


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        api = Api(settings.kubeconfig)
        self._metrics = metrics = Metrics()
        self._events = Events(api, settings.node_name)
        self._store = store = ClaimStore(
            settings.claims_dir, settings.plugin_dir / "limiter", settings.cdi_dir
        )
        reader = ClaimReader(api, DRIVER_NAME)
        self._preparer = Preparer(reader, store, settings.node_name, settings.slots)
        self._service = DraService(self._preparer, settings.node_name, metrics.observe_claim)
        self._registration = Registration(DRIVER_NAME, settings.dra_socket)
        self._publisher = publisher = Publisher(
            api,
            self._events,
            settings.node_name,
            settings.slots,
            settings.placeholders,
            metrics.count_slice_write,
        )
        self._holders = Holders(reader)
        self._watchdog = Watchdog(settings, store, self._warn_on_claim)
        self._discovery = Discovery(settings.driver_root, settings.host_root, settings.sysfs_root)
        self._inventory = Inventory()
        self._stop = threading.Event()
        self._failure: str | None = None
        metrics.gpus.set_function(lambda: len(self._inventory.gpus))
        metrics.sharing.set_function(lambda: bool(publisher.layout and publisher.layout.sharing))
        metrics.ready.set_function(lambda: self._readiness() is None)
        metrics.prepared.set_function(lambda: len(store.plans()))
        metrics.registry.register(UsageCollector(store, self._watchdog, self._holders))

    def run(self) -> None:
        """Until SIGTERM or SIGINT. The slices stay, so that a restart does not disturb the scheduler."""
        settings = self._settings
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stop.set())
        with _sole_use_of(settings.plugin_dir):
            self._store.open()
            self._look_for_gpus()
            # Also on a node without GPUs: pods whose claims were prepared earlier must be able to end.
            with (
                self._service.serving(settings.dra_socket),
                self._registration.serving(settings.registration_socket),
            ):
                if settings.http_address:
                    probes = {"/healthz": self._liveness, "/readyz": self._readiness}
                    start_http(settings.http_address, self._metrics.registry, probes)
                for job in (
                    self._offer_gpus,
                    self._watch_driver,
                    self._follow_holders,
                    self._events.keep_sending,
                ):
                    self._start(job)
                self._stop.wait()
        if self._failure:
            raise DriverError(self._failure)

    def _start(self, job: Callable[[], None]) -> None:
        """A daemon without one of its jobs would look healthy, so a job that fails ends the process."""

        def run() -> None:
            try:
                job()
            except Exception as error:
                if not isinstance(error, DriverError):
                    log.exception("%s failed", job.__name__)
                self._failure = str(error) or repr(error)
                self._stop.set()

        threading.Thread(target=run, name=job.__name__, daemon=True).start()

    def _offer_gpus(self) -> None:
        self._report_hardware()
        withdrawn = False
        while not self._inventory.gpus:
            withdrawn = withdrawn or self._publisher.withdraw()
            time.sleep(_HARDWARE_CHECK_SECONDS)
            if self._look_for_gpus():
                self._report_hardware()
        self._start(self._watch_use)
        # A pod that is placed before the kubelet knows the driver waits a minute for its next try.
        self._registration.accepted.wait(_REGISTRATION_WAIT_SECONDS)
        self._publisher.keep_published(self._inventory.gpus)

    def _watch_driver(self) -> None:
        while not self._discovery.driver_has_changed(self._inventory):
            time.sleep(_HARDWARE_CHECK_SECONDS)
        raise DriverError(
            "the NVIDIA driver has changed; the plugin must be started again to use the new one"
        )

    def _watch_use(self) -> None:
        self._watchdog.watch(self._inventory.gpus, self._discovery.nvml_session)

    def _follow_holders(self) -> None:
        """Apart from the watchdog, which must go on while the API server is slow."""
        while True:
            time.sleep(ROUND_SECONDS)
            self._holders.refresh([plan.claim for plan in self._store.plans()], time.monotonic())

    def _warn_on_claim(self, claim: ClaimRef, reason: str, message: str) -> None:
        self._events.warn_on_claim(claim, self._holders.pods.get(claim, ()), reason, message)

    def _look_for_gpus(self) -> bool:
        """True if the inventory has changed."""
        inventory = self._discovery.take_inventory()
        if inventory == self._inventory:
            return False
        self._preparer.use(inventory)
        self._inventory = inventory
        return True

    def _report_hardware(self) -> None:
        if self._inventory.problem:
            self._events.warn_on_node("GPUsUnusable", self._inventory.problem)
        elif not self._inventory.gpus:
            log.info("this node has no GPU; idle until one appears")

    def _liveness(self) -> str | None:
        """Only what a restart would cure."""
        for path in (
            self._settings.dra_socket,
            self._settings.registration_socket,
            self._store.limiter_dir / LIBRARY,
        ):
            if not path.exists():
                return f"{path} is gone"
        return None

    def _readiness(self) -> str | None:
        if not self._inventory.gpus:
            return self._inventory.problem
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
