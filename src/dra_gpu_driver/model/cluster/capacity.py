"""A device's capacities, and what the scheduler charges a request for each."""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from dra_gpu_driver.model.claims import Json
from dra_gpu_driver.model.quantity import parse_quantity

Amount = int | Fraction
"""An int wherever it is whole, which is many times faster to add."""

_LARGEST = Fraction(2**63 - 1)


@lru_cache(maxsize=4096)
def parse_amount(text: str) -> Amount:
    """For text that the API server has accepted. It never fails, so no tenant's claim can stop a view."""
    try:
        amount = max(-_LARGEST, min(parse_quantity(text), _LARGEST))
    except ValueError:
        amount = _LARGEST
    return int(amount) if amount.denominator == 1 else amount


def parse_amounts(amounts: Json) -> dict[str, Amount]:
    return {name: parse_amount(text) for name, text in amounts.items()}


@dataclass(frozen=True, slots=True)
class Capacity:
    value: Amount
    default: Amount | None = None
    minimum: Amount | None = None
    maximum: Amount | None = None
    step: Amount | None = None
    valid_values: tuple[Amount, ...] = ()

    def charge(self, asked: Amount | None) -> Amount:
        """What a request consumes, once the policy has rounded it up."""
        if asked is None:
            return self.value if self.default is None else self.default
        if self.minimum is None:
            return next((valid for valid in self.valid_values if valid >= asked), asked)
        if asked < self.minimum or not self.step:
            return max(asked, self.minimum)
        return asked + (self.minimum - asked) % self.step

    @property
    def largest_request(self) -> Amount:
        ceiling = self.valid_values[-1] if self.valid_values else self.maximum
        return self.value if ceiling is None else min(ceiling, self.value)


def parse_capacity(capacity: Json) -> Capacity:
    policy = capacity.get("requestPolicy", {})
    valid_range = policy.get("validRange", {})
    bounds = (policy.get("default"), valid_range.get("min"), valid_range.get("max"), valid_range.get("step"))
    return _shared_capacity(capacity["value"], bounds, tuple(policy.get("validValues", ())))


@lru_cache(maxsize=1024)
def _shared_capacity(value: str, bounds: tuple[str | None, ...], valid_values: tuple[str, ...]) -> Capacity:
    default, minimum, maximum, step = (None if text is None else parse_amount(text) for text in bounds)
    return Capacity(
        parse_amount(value), default, minimum, maximum, step, tuple(map(parse_amount, valid_values))
    )
