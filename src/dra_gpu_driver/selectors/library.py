"""The functions that Kubernetes adds to CEL: quantities, versions, and some on lists."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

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
_BOOL, _INT, _STRING = cel.Type.BOOL, cel.Type.INT, cel.Type.STRING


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


def _is_integer(value: _Quantity) -> bool:
    return _amount(value).denominator == 1 and abs(_amount(value)) < 2**63


def _as_integer(value: _Quantity) -> int:
    if not _is_integer(value):
        raise ValueError(f"{value.name} is not an integer")
    return int(_amount(value))


def _compare(left: Any, right: Any) -> int:
    return int(left > right) - int(left < right)


def _succeeds(function: Callable[..., object]) -> Callable[..., bool]:
    def test(*arguments: object) -> bool:
        try:
            function(*arguments)
        except ValueError:
            return False
        return True

    return test


def declarations() -> list[cel.FunctionDecl]:
    overloads: dict[str, list[cel.Overload]] = {}

    def declare(name: str, parameters: list[cel.Type], result: cel.Type, body: Callable[..., Any]) -> None:
        """A name that starts with a dot is a method of the first parameter."""
        known = overloads.setdefault(name.lstrip("."), [])
        known.append(cel.Overload(f"k8s_{name}_{len(known)}", result, parameters, name[0] == ".", body))

    def declare_order(kind: cel.Type, key: Callable[[Any], Any]) -> None:
        declare(".compareTo", [kind, kind], _INT, lambda a, b: _compare(key(a), key(b)))
        declare(".isLessThan", [kind, kind], _BOOL, lambda a, b: key(a) < key(b))
        declare(".isGreaterThan", [kind, kind], _BOOL, lambda a, b: key(a) > key(b))

    declare("quantity", [_STRING], _QUANTITY, lambda text: quantity_value(parse_quantity(text)))
    declare("isQuantity", [_STRING], _BOOL, _succeeds(parse_quantity))
    declare("sign", [_QUANTITY], _INT, lambda a: _compare(_amount(a), 0))
    declare(".isInteger", [_QUANTITY], _BOOL, _is_integer)
    declare(".asInteger", [_QUANTITY], _INT, _as_integer)
    declare(".asApproximateFloat", [_QUANTITY], cel.Type.DOUBLE, lambda a: float(_amount(a)))
    for other in (_QUANTITY, _INT):
        declare(".add", [_QUANTITY, other], _QUANTITY, lambda a, b: quantity_value(_amount(a) + _amount(b)))
        declare(".sub", [_QUANTITY, other], _QUANTITY, lambda a, b: quantity_value(_amount(a) - _amount(b)))
    declare_order(_QUANTITY, _amount)

    for parameters in ([_STRING], [_STRING, _BOOL]):
        declare("semver", parameters, _SEMVER, semver_value)
        declare("isSemver", parameters, _BOOL, _succeeds(semver_value))
    declare(".major", [_SEMVER], _INT, lambda a: _version(a).major)
    declare(".minor", [_SEMVER], _INT, lambda a: _version(a).minor)
    declare(".patch", [_SEMVER], _INT, lambda a: _version(a).patch)
    declare_order(_SEMVER, _version)

    declare(".isSorted", [cel.Type.LIST], _BOOL, lambda items: items == sorted(items))
    for function in (sum, min, max):
        declare(f".{function.__name__}", [cel.Type.LIST], cel.Type.DYN, function)

    return [cel.FunctionDecl(name, known) for name, known in overloads.items()]
