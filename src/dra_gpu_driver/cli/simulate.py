"""`simulate`."""

from pathlib import Path

import click

from dra_gpu_driver.cli.options import absolute_path, gpus_option, output_option


@click.command()
@gpus_option(default="a10x2")
@output_option()
@click.argument("directory", type=absolute_path, metavar="DIR")
def simulate(gpus: str, output: str, directory: Path) -> None:
    """Write a driver root with simulated GPUs, for --driver-root."""
    from dra_gpu_driver.cli.reports import print_report
    from dra_gpu_driver.lab.simulator.driver_root import assemble, write_driver_root
    from dra_gpu_driver.lab.simulator.profiles import parse_gpu_list

    machine = assemble(parse_gpu_list(gpus), seed=str(directory))
    write_driver_root(directory, machine)
    rows = [
        {
            "minor": gpu.minor,
            "name": gpu.profile.product_name,
            "uuid": gpu.uuid,
            "usable_mib": gpu.profile.total_mib - gpu.profile.reserved_mib,
        }
        for gpu in machine
    ]
    print_report(rows, output)
