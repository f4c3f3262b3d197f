"""The functions that Kubernetes adds to CEL: quantities, versions, lists and regular expressions."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import re2
import semver
from cel_expr_python import cel
from google.protobuf import source_context_pb2, type_pb2

from dra_gpu_driver.model.quantity import parse_quantity

# The runtime has no opaque values, so two stock messages carry a canonical text each. That keeps the types
# apart, and makes `==` mean what it means in Kubernetes.
_Quantity = type_pb2.EnumValue
_Semver = source_context_pb2.SourceContext
_QUANTITY = cel.Type(_Quantity.DESCRIPTOR.full_name)
_SEMVER = cel.Type(_Semver.DESCRIPTOR.full_name)
_ANY, _BOOL, _INT, _LIST, _STRING = cel.Type.DYN, cel.Type.BOOL, cel.Type.INT, cel.Type.LIST, cel.Type.STRING


def quantity_value(amount: Fraction | int) -> _Quantity:
    return _Quantity(name=str(amount))


def semver_value(text: str, normalize: bool = False) -> _Semver:
    if normalize:
        text = re.sub(r"(^|\.)0+(?=[0-9])", r"\1", text.removeprefix("v"))
    version = semver.Version.parse(text, optional_minor_and_patch=normalize)
    return _Semver(file_name=str(version.replace(build=None)))


def _amount(value: _Quantity | int) -> Fraction:
    return Fraction(value if isinstance(value, int) else value.name)


def _version(value: _Semver) -> semver.Version:
    return semver.Version.parse(value.file_name)


def _ordered(value: _Quantity | _Semver) -> Any:
    return _amount(value) if isinstance(value, _Quantity) else _version(value)


def _is_integer(value: _Quantity) -> bool:
    return _amount(value).denominator == 1 and abs(_amount(value)) < 2**63


def _as_integer(value: _Quantity) -> int:
    if not _is_integer(value):
        raise ValueError(f"{value.name} is not an integer")
    return int(_amount(value))


def _compare(left: Any, right: Any) -> int:
    return int(left > right) - int(left < right)


def _positions(items: list[object], wanted: object) -> list[int]:
    return [position for position, item in enumerate(items) if item == wanted]


def _find_all(text: str, pattern: str, limit: int = -1) -> list[str]:
    # RE2 has Go's syntax, and takes linear time whatever pattern a tenant writes.
    found = [match.group() for match in re2.finditer(pattern, text)]
    return found if limit < 0 else found[:limit]


def _succeeds(function: Callable[..., object]) -> Callable[..., bool]:
    def test(*arguments: object) -> bool:
        try:
            function(*arguments)
        except ValueError:
            return False
        return True

    return test


def kubernetes_library() -> cel.CelExtension:
    overloads: dict[str, list[cel.Overload]] = {}

    def declare(name: str, parameters: list[cel.Type], result: cel.Type, body: Callable[..., Any]) -> None:
        """A name that starts with a dot is a method of the first parameter."""
        known = overloads.setdefault(name.lstrip("."), [])
        known.append(cel.Overload(f"k8s_{name}_{len(known)}", result, parameters, name[0] == ".", body))

    declare("quantity", [_STRING], _QUANTITY, lambda text: quantity_value(parse_quantity(text)))
    declare("isQuantity", [_STRING], _BOOL, _succeeds(parse_quantity))
    declare("sign", [_QUANTITY], _INT, lambda a: _compare(_amount(a), 0))
    declare(".isInteger", [_QUANTITY], _BOOL, _is_integer)
    declare(".asInteger", [_QUANTITY], _INT, _as_integer)
    declare(".asApproximateFloat", [_QUANTITY], cel.Type.DOUBLE, lambda a: float(_amount(a)))
    for other in (_QUANTITY, _INT):
        declare(".add", [_QUANTITY, other], _QUANTITY, lambda a, b: quantity_value(_amount(a) + _amount(b)))
        declare(".sub", [_QUANTITY, other], _QUANTITY, lambda a, b: quantity_value(_amount(a) - _amount(b)))

    for parameters in ([_STRING], [_STRING, _BOOL]):
        declare("semver", parameters, _SEMVER, semver_value)
        declare("isSemver", parameters, _BOOL, _succeeds(semver_value))
    declare(".major", [_SEMVER], _INT, lambda a: _version(a).major)
    declare(".minor", [_SEMVER], _INT, lambda a: _version(a).minor)
    declare(".patch", [_SEMVER], _INT, lambda a: _version(a).patch)

    # The runtime cannot overload on two message types, so one function serves both.
    declare(".compareTo", [_ANY, _ANY], _INT, lambda a, b: _compare(_ordered(a), _ordered(b)))
    declare(".isLessThan", [_ANY, _ANY], _BOOL, lambda a, b: _ordered(a) < _ordered(b))
    declare(".isGreaterThan", [_ANY, _ANY], _BOOL, lambda a, b: _ordered(a) > _ordered(b))

    declare(".isSorted", [_LIST], _BOOL, lambda items: items == sorted(items))
    for function in (sum, min, max):
        declare(f".{function.__name__}", [_LIST], _ANY, function)
    declare(".indexOf", [_LIST, _ANY], _INT, lambda items, item: min(_positions(items, item), default=-1))
    declare(".lastIndexOf", [_LIST, _ANY], _INT, lambda items, item: max(_positions(items, item), default=-1))

    declare(".find", [_STRING, _STRING], _STRING, lambda text, pattern: "".join(_find_all(text, pattern, 1)))
    for parameters in ([_STRING, _STRING], [_STRING, _STRING, _INT]):
        declare(".findAll", parameters, _LIST, _find_all)

    return cel.CelExtension(
        "kubernetes", [cel.FunctionDecl(name, known) for name, known in overloads.items()]
    )
