"""A ResourceClaim, reduced to what a node needs to know."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dra_gpu_driver.model.errors import ClaimError, Reason
from dra_gpu_driver.model.names import is_dns_label, is_dns_subdomain
from dra_gpu_driver.model.parts import whole_name
from dra_gpu_driver.model.quantity import parse_quantity

Json = dict[str, Any]


def check_uid(uid: str) -> None:
    """A UID must pass this before it becomes part of a path."""
    if not is_dns_label(uid):
        raise ClaimError(
            Reason.BAD_REFERENCE, f"{uid[:80]!r} is not a UID: it must be 1 to 63 of a-z, 0-9 and '-'"
        )


@dataclass(frozen=True)
class ClaimRef:
    """All that the kubelet tells of a claim. It cannot be built from unsafe text."""

    namespace: str
    name: str
    uid: str

    def __post_init__(self) -> None:
        check_uid(self.uid)
        if not (is_dns_label(self.namespace) and is_dns_subdomain(self.name)):
            raise ClaimError(
                Reason.BAD_REFERENCE,
                f"namespace {self.namespace[:80]!r} and name {self.name[:80]!r} cannot be a claim's: "
                "they must be made of a-z, 0-9, '-' and, in the name, '.'",
            )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class PodRef:
    """A pod in its claim's namespace."""

    name: str
    uid: str


@dataclass(frozen=True)
class Request:
    name: str
    """`main`, or `main/sub` for an alternative under `firstAvailable`."""
    device_class: str
    selectors: tuple[str, ...]
    wants_all: bool
    capacity: Mapping[str, Fraction]


@dataclass(frozen=True)
class Result:
    """One device, or one share of it, that the scheduler gave to a request."""

    request: str
    """Matches `Request.name`."""
    pool: str
    device: str
    admin_access: bool
    share_id: str | None
    consumed: Mapping[str, Fraction]

    @property
    def main_request(self) -> str:
        """The name by which containers refer to the request."""
        return whole_name(self.request.partition("/")[0])

    @property
    def on_shareable_device(self) -> bool:
        return self.share_id is not None or bool(self.consumed)


@dataclass(frozen=True)
class OpaqueConfig:
    from_class: bool
    requests: tuple[str, ...]
    parameters: object

    def applies_to(self, result: Result) -> bool:
        return not self.requests or result.request in self.requests or result.main_request in self.requests


@dataclass(frozen=True)
class Claim:
    """A claim as one driver sees it: other drivers' results and config are left out."""

    ref: ClaimRef
    requests: tuple[Request, ...]
    results: tuple[Result, ...]
    configs: tuple[OpaqueConfig, ...]
    pods: tuple[PodRef, ...]
    made_for_pod: bool
    """Then no other pod will come to use it."""


def parse_claim(claim: Json, driver: str) -> Claim:
    metadata = claim["metadata"]
    allocated = claim.get("status", {}).get("allocation", {}).get("devices", {})
    return Claim(
        ref=ClaimRef(metadata["namespace"], metadata["name"], metadata["uid"]),
        requests=tuple(_parse_requests(claim["spec"].get("devices", {}).get("requests") or ())),
        results=tuple(
            Result(
                request=result["request"],
                pool=result["pool"],
                device=result["device"],
                admin_access=bool(result.get("adminAccess")),
                share_id=result.get("shareID"),
                consumed=_parse_amounts(result.get("consumedCapacity", {})),
            )
            for result in allocated.get("results", ())
            if result["driver"] == driver
        ),
        configs=tuple(
            OpaqueConfig(
                from_class=config["source"] == "FromClass",
                requests=tuple(config.get("requests", ())),
                parameters=config["opaque"]["parameters"],
            )
            for config in allocated.get("config", ())
            if config.get("opaque", {}).get("driver") == driver
        ),
        pods=tuple(
            PodRef(user["name"], user["uid"])
            for user in claim.get("status", {}).get("reservedFor", ())
            if user["resource"] == "pods"
        ),
        made_for_pod=any(owner["kind"] == "Pod" for owner in metadata.get("ownerReferences", ())),
    )


def parse_selectors(owner: Json) -> tuple[str, ...]:
    """The CEL expressions of a request, or of a DeviceClass's spec."""
    return tuple(selector["cel"]["expression"] for selector in owner.get("selectors", ()))


def _parse_requests(requests: list[Json] | tuple[()]) -> Iterator[Request]:
    for request in requests:
        if "exactly" in request:
            yield _parse_request(request["name"], request["exactly"])
        for alternative in request.get("firstAvailable", ()):
            yield _parse_request(f"{request['name']}/{alternative['name']}", alternative)


def _parse_request(name: str, request: Json) -> Request:
    return Request(
        name=name,
        device_class=request["deviceClassName"],
        selectors=parse_selectors(request),
        wants_all=request.get("allocationMode") == "All",
        capacity=_parse_amounts(request.get("capacity", {}).get("requests", {})),
    )


def _parse_amounts(amounts: Mapping[str, str]) -> dict[str, Fraction]:
    try:
        return {name: parse_quantity(amount) for name, amount in amounts.items()}
    except ValueError as error:
        raise ClaimError(Reason.BAD_SHARE, f"capacity {error}") from None
