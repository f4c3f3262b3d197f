"""Real pods under a seeded storm of faults. Exits with 1 unless every check holds."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from dra_gpu_driver.lab.lifecycle import LabSpec, temporary_lab

from chaos.storm import GPUS, run_storm

TESTS = Path(__file__).resolve().parents[1]


def main():
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--claims", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument(
        "--seed", type=int, default=1, help="fixes the claims and the faults, not their timing"
    )
    parser.add_argument("--on-node", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on_node:
        report = run_storm(arguments.claims, arguments.faults, arguments.seed)
        print(json.dumps(report, indent=2))
        return bool(report["violations"])
    with temporary_lab(LabSpec(GPUS, plugin=False, also_expose=[TESTS])) as cluster:
        cluster.kubectl("apply", f"--filename={TESTS.parent}/deviceclasses")
        command = [f"PYTHONPATH={TESTS}", sys.executable, "-m", "chaos", "--on-node", *sys.argv[1:]]
        return subprocess.run(cluster.on_node(command), check=False).returncode


sys.exit(main())
