"""Runs `doctor` against a lab."""

import subprocess

from support.plugin import COMMAND


def doctor(lab, *flags):
    return subprocess.run([*COMMAND, "doctor", *flags], env=lab.environment(), capture_output=True, text=True)
