"""The stored form of a plan. Every later release must be able to read every version of it."""

import json
from collections.abc import Callable

from dra_gpu_driver.model.claims import ClaimRef, Json
from dra_gpu_driver.model.errors import ClaimError, Reason
from dra_gpu_driver.model.grants import G, Plan
from dra_gpu_driver.model.names import is_dns_label

_VERSION = 1


class DamagedRecordError(Exception):
    pass


def encode_record(plan: Plan[G]) -> bytes:
    record = {
        "version": _VERSION,
        "claim": vars(plan.claim),
        "grants": [vars(grant) for grant in plan.grants],
    }
    return json.dumps(record).encode() + b"\n"


def decode_record(content: bytes, decode_grant: Callable[[Json], G]) -> Plan[G]:
    try:
        record = json.loads(content)
        version = int(record["version"])
        if version <= _VERSION:
            plan = Plan(ClaimRef(**record["claim"]), tuple(map(decode_grant, record["grants"])))
            if not all(map(is_dns_label, plan.grant_ids)):
                raise ValueError("a grant's ID is unfit for a file's name")
            return plan
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, ClaimError) as error:
        raise DamagedRecordError(repr(error)) from error
    raise ClaimError(
        Reason.STORAGE,
        f"its record has format {version}, and this release reads up to {_VERSION}. "
        "Go back to the newer release, or delete the pods that use the claim.",
    )
