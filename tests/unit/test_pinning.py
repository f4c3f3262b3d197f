import pytest

from dra_gpu_driver._built.nri import api_pb2 as wire
from dra_gpu_driver.cpu.nri import NriPlugin
from dra_gpu_driver.cpu.pinning import Machine, Pin, Pinning, refuse_unenforceable
from dra_gpu_driver.model.claims import ClaimRef
from dra_gpu_driver.model.cpus import CpuGrant, Mode
from dra_gpu_driver.model.errors import DriverError
from dra_gpu_driver.model.grants import Plan
from dra_gpu_driver.prepare.provider import Rendered
from dra_gpu_driver.prepare.record import decode_record
from dra_gpu_driver.prepare.store import ClaimStore

CORES = CpuGrant("a", "cores", "p-numa0", "s", "p", Mode.EXCLUSIVE, "2-3", None)
MACHINE = Machine(frozenset(range(4)), frozenset({2, 3}))


@pytest.mark.parametrize(("grants", "online"), [([], {2, 3}), ([CORES], {0, 1})])
def test_an_empty_set_is_never_applied(grants, online):
    pinning, machine = Pinning(), Machine(frozenset(online), MACHINE.reserved)
    pinning.add("c", grants, None)

    assert (pinning.pin("c", machine), pinning.changes(machine)) == (None, {})


def test_a_container_whose_cores_are_offline_is_refused():
    with pytest.raises(DriverError, match="2-3 are offline"):
        refuse_unenforceable([CORES], Machine(frozenset({0, 1}), MACHINE.reserved))


def test_only_what_is_wrong_is_updated_and_only_once():
    pinning = Pinning()
    pinning.add("right", [], Pin(frozenset({0, 1}), 500))
    pinning.add("wrong", [], Pin(frozenset()))

    assert pinning.changes(MACHINE) == {"wrong": Pin(frozenset({0, 1}))}
    assert pinning.changes(MACHINE) == {}
    assert pinning.changes(Machine(MACHINE.online, frozenset({3}))).keys() == {"right", "wrong"}


def test_version_1_records_of_cpus_open_whole():
    """Nodes hold such records. If this fails, add a migration; never edit the text."""
    stored = (
        b'{"version": 1, "claim": {"namespace": "ns", "name": "c", "uid": "0a1b"}, "grants": [{"id": "a", '
        b'"request": "cores", "device": "p-numa0", "share_id": "s", "pool": "p", "mode": "exclusive", '
        b'"cpus": "2-3", "millicpus": null}]}\n'
    )

    plan = decode_record(stored, CpuGrant.from_record)

    assert plan == Plan(ClaimRef("ns", "c", "0a1b"), (CORES,))
    assert CORES.file_content(plan.claim) == (
        b"version=1\npool=p\nmode=exclusive\ncpus=2-3\nmillicpus=unlimited\nclaim=ns/c\nrequest=cores\n"
    )


def test_a_container_whose_record_is_lost_is_pinned_once_that_is_rebuilt(tmp_path):
    store = ClaimStore("cpu.dra.internal", tmp_path, tmp_path / "cdi", tmp_path, CpuGrant.from_record)
    container = wire.Container(id="c", mounts=[wire.Mount(source=bytes(store.directory("u") / CORES.id))])

    def connect():
        plugin = NriPlugin(store, lambda: MACHINE, frozenset(), lambda: None)
        reply = plugin.methods()["Synchronize"](wire.SynchronizeRequest(containers=[container]))
        return plugin, [update.linux.resources.cpu.cpus for update in reply.update]

    first, updates = connect()
    assert (updates, first.is_done()) == ([], False)

    store.restore(Plan(ClaimRef("ns", "c", "u"), (CORES,)), Rendered([], b""))

    assert (first.is_done(), connect()[1]) == (True, ["2-3"])
