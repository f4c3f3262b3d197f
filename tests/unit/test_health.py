from dataclasses import replace

import pytest

from dra_gpu_driver.hardware.cards import Card, MigInstance
from dra_gpu_driver.hardware.describe import nvlink_groups
from dra_gpu_driver.hardware.health import Condition, Recovery, Xid
from dra_gpu_driver.hardware.logbook import encode_logbook, read_logbook

CARD = Card("GPU-0", 0, "0", "A100", "Nvidia", "Ampere", "None", "8.0", 1 << 30, [], None)


def after(code, *answers):
    """Each answer is a recovery action and the seconds since the XID."""
    condition = Condition(CARD, recovery=answers[0][0]).after_xid(Xid(code, None, 0))
    for recovery, now in answers:
        condition = condition.after_answer(CARD, recovery, now)
    return condition


@pytest.mark.parametrize(
    ("code", "answers", "advice"),
    [
        (61, [(Recovery.NONE, 59)], "healthy again after 60 seconds"),
        (61, [(Recovery.NONE, 60)], None),
        (61, [(Recovery.UNKNOWN, 60)], None),
        (48, [(Recovery.NONE, 60)], None),
        (48, [(Recovery.UNKNOWN, 9999)], "--gpu-reset"),
        (61, [(Recovery.RESET, 9999)], "--gpu-reset"),
        (61, [(Recovery.REBOOT, 9999)], "reboot"),
        (48, [(Recovery.RESET, 1), (Recovery.NONE, 2)], None),
    ],
)
def test_when_an_xid_stops_counting(code, answers, advice):
    fault = after(code, *answers).fault()

    assert (fault.reason == f"xid-{code}" and advice in fault.message) if advice else fault is None


@pytest.mark.parametrize(("code", "still_counts"), [(48, True), (79, False)])
def test_answering_again_after_an_error_is_no_reset(code, still_counts):
    lost = after(code, (Recovery.UNKNOWN, 1)).after_error("Unknown Error", asks_for_reset=False)

    assert bool(lost.after_answer(CARD, Recovery.UNKNOWN, 2).fault()) == still_counts


def test_a_recovery_action_counts_even_if_its_xid_was_never_heard():
    assert Condition().after_answer(CARD, Recovery.RESET, 0).fault().reason == "needs-reset"


def test_a_storm_of_xids_takes_no_more_memory():
    condition = Condition(CARD)
    for at in range(1000):
        condition = condition.after_xid(Xid(61, None, at))

    assert condition.xids == (Xid(61, None, 999),)


def test_the_logbook_holds_until_a_reboot(tmp_path):
    card = replace(CARD, mig_instances=[MigInstance("MIG-1", "1g.5gb", 1, 0, 5, {"decoders": 0})])
    conditions = [Condition(card, xids=(Xid(61, 1, 5.5),)), Condition(error="lost")]
    path = tmp_path / "gpus.json"

    path.write_bytes(encode_logbook(conditions))
    assert read_logbook(path) == conditions
    for content in (encode_logbook(conditions).replace(b'id": "', b'id": "0'), b"[]", b"{"):
        path.write_bytes(content)
        assert read_logbook(path) == []


def test_in_a_cube_mesh_a_group_has_only_cards_that_are_all_linked():
    """As in a DGX-1: two full quads, and each card also linked to its twin in the other."""
    cards = [
        replace(CARD, uuid=str(n), pci_address=str(n), nvlink_peers=[str(n ^ step) for step in (1, 2, 3, 4)])
        for n in range(8)
    ]

    assert list(nvlink_groups(cards).values()) == ["0"] * 4 + ["4"] * 4


def test_without_mig_an_xid_is_the_cards_whatever_instance_it_names():
    assert Condition(CARD).after_xid(Xid(48, 0, 0)).fault().reason == "xid-48"
