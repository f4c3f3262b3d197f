"""Names for the parts of a request that admission has split, one part for each device.

The plugin gives every part to a container that names the whole request. So a pod needs no change, and may be
created before its claim.
"""

import re

MAX_WHOLE_NAME_LENGTH = 63 - len("--part-32")
_SUFFIX = re.compile(r"--part-[0-9]+$")


def part_names(whole: str, count: int) -> list[str]:
    """The first part keeps the name, so whatever refers to the request stays valid."""
    return [whole, *(f"{whole}--part-{number}" for number in range(2, count + 1))]


def whole_name(request: str) -> str:
    return _SUFFIX.sub("", request)
