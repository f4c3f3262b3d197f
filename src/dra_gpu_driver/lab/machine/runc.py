"""Stands before runc's `create` and `update`. The lab has no cgroups and its CPUs are simulated, so this logs
the cpuset and quota that containerd asks for, and keeps them from runc.

It runs as a script for every container, and so imports little.
"""

import json
import os
import sys


def main(log_path: str, arguments: list[str]) -> None:
    entry = {"id": arguments[-1]}
    if "update" in arguments:
        entry |= json.load(sys.stdin).get("cpu", {})
    else:
        path = f"{arguments[arguments.index('--bundle') + 1]}/config.json"
        with open(path) as file:  # noqa: PTH123
            config = json.load(file)
        entry |= config["linux"].get("resources", {}).pop("cpu", {})
        with open(path, "w") as file:  # noqa: PTH123
            json.dump(config, file)
    with open(log_path, "a") as log:  # noqa: PTH123
        log.write(json.dumps(entry) + "\n")
    if "update" not in arguments:
        os.execvp("runc", ["runc", *arguments])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
