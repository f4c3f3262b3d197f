"""The stored form of a plan. Every later release must be able to read every version of it."""

import json

from dra_gpu_driver.model.claims import ClaimRef
from dra_gpu_driver.model.errors import ClaimError, Reason
from dra_gpu_driver.model.grants import Access, Grant, Plan

_VERSION = 1


class DamagedRecordError(Exception):
    pass


def encode_record(plan: Plan) -> bytes:
    record = {
        "version": _VERSION,
        "claim": vars(plan.claim),
        "grants": [vars(grant) for grant in plan.grants],
    }
    return json.dumps(record).encode() + b"\n"


def decode_record(content: bytes) -> Plan:
    try:
        record = json.loads(content)
        version = int(record["version"])
        if version <= _VERSION:
            grants = (Grant(**grant | {"access": Access(grant["access"])}) for grant in record["grants"])
            return Plan(ClaimRef(**record["claim"]), tuple(grants))
    except (ValueError, KeyError, TypeError, ClaimError) as error:
        raise DamagedRecordError(repr(error)) from error
    raise ClaimError(
        Reason.STORAGE,
        f"its record has format {version}, and this release reads up to {_VERSION}. "
        "Go back to the newer release, or delete the pods that use the claim.",
    )
