"""Carries a change of plain data over to the YAML tree that it was read from."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from ruamel.yaml.comments import CommentedBase, CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString
from ruamel.yaml.tokens import CommentToken

# kubectl reads YAML 1.1, where these are not strings. The library writes 1.2, and would leave them bare.
_NOT_A_STRING = re.compile(r"y|n|yes|no|on|off|[0-9][0-9_:]*", re.IGNORECASE)


def graft(node: Any, before: Any, after: Any, homeless: list[str]) -> Any:
    """`node` is not changed: an alias may share it. Comments that lose their place go to `homeless`."""
    if before == after:
        return node
    if isinstance(before, dict) and isinstance(after, dict):
        return _graft_mapping(node, before, after, homeless)
    if isinstance(before, list) and isinstance(after, list):
        return _graft_sequence(node, before, after, homeless)
    homeless += _comments_under(node)
    return fresh(after)


def fresh(value: Any) -> Any:
    if isinstance(value, dict):
        return CommentedMap((key, fresh(item)) for key, item in value.items())
    if isinstance(value, list):
        return CommentedSeq(map(fresh, value))
    if isinstance(value, str) and _NOT_A_STRING.fullmatch(value):
        return DoubleQuotedScalarString(value)
    return value


def _graft_mapping(node: CommentedMap, before: Any, after: Any, homeless: list[str]) -> CommentedMap:
    result = CommentedMap()
    _copy_looks(node, result)
    for key, child in node.items():
        notes = node.ca.items.get(key)
        if key not in after:
            homeless += (*_comments_in(notes), *_comments_under(child))
            continue
        result[key] = graft(child, before[key], after[key], homeless)
        if notes and (before[key] is None) == (after[key] is None):
            result.ca.items[key] = deepcopy(notes)
        else:
            homeless += _comments_in(notes)
    for key in after:
        if key not in before:
            result[key] = fresh(after[key])
    return result


def _graft_sequence(node: CommentedSeq, before: Any, after: Any, homeless: list[str]) -> CommentedSeq:
    result = CommentedSeq()
    _copy_looks(node, result)
    unplaced = list(range(len(before)))
    for position, item in enumerate(after):
        if len(before) == len(after):
            origin: int | None = position
        else:
            origin = next((index for index in unplaced if _is_same_entry(before[index], item)), None)
        if origin is None:
            result.append(fresh(item))
            continue
        unplaced.remove(origin)
        result.append(graft(node[origin], before[origin], item, homeless))
        if origin in node.ca.items:
            result.ca.items[position] = deepcopy(node.ca.items[origin])
    for index in unplaced:
        homeless += (*_comments_in(node.ca.items.get(index)), *_comments_under(node[index]))
    return result


def _is_same_entry(old: Any, new: Any) -> bool:
    is_named = isinstance(old, dict) and isinstance(new, dict) and "name" in old
    return bool(old["name"] == new.get("name") if is_named else old == new)


def _copy_looks(source: CommentedBase, target: CommentedBase) -> None:
    target.ca.comment, target.ca.end = deepcopy((source.ca.comment, source.ca.end))
    if source.fa.flow_style() and source:
        target.fa.set_flow_style()


def _comments_under(node: Any) -> Iterator[str]:
    if isinstance(node, (CommentedMap, CommentedSeq)):
        yield from _comments_in([node.ca.comment, *node.ca.items.values(), node.ca.end])
        for child in node.values() if isinstance(node, dict) else node:
            yield from _comments_under(child)


def _comments_in(notes: Any) -> Iterator[str]:
    if isinstance(notes, CommentToken):
        lines = (line.strip() for line in notes.value.splitlines())
        yield from (line.removeprefix("#").strip() for line in lines if line)
    elif isinstance(notes, list):
        for each in notes:
            yield from _comments_in(each)
