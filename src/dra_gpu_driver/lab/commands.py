"""Runs other programs."""

import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from dra_gpu_driver.model.errors import DriverError

T = TypeVar("T")


def require(program: str, package: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise DriverError(f"the lab needs `{program}`. Install the package {package}.")
    return path


def capture(
    command: Sequence[str], *, stdin: str = "", env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    done = subprocess.run(command, input=stdin, env=env, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise DriverError(f"`{' '.join(command)[:300]}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def wait_for(what: str, attempt: Callable[[], T | None], seconds: float = 120) -> T:
    """The first true result of `attempt`. A DriverError from it counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        cause = ""
        try:
            if result := attempt():
                return result
        except DriverError as error:
            cause = f": {error}"
        if time.monotonic() > deadline:
            raise DriverError(f"gave up waiting for {what} after {seconds:g} s{cause}")
        time.sleep(0.2)
