"""The `dra-gpu-driver` command. Each subcommand imports what it needs only when it runs."""

import sys
from typing import Any

import click

from dra_gpu_driver.cli.convert import convert
from dra_gpu_driver.cli.dashboard import dashboard
from dra_gpu_driver.cli.demo import demo
from dra_gpu_driver.cli.doctor import doctor
from dra_gpu_driver.cli.lab import lab
from dra_gpu_driver.cli.plugin import plugin
from dra_gpu_driver.cli.simulate import simulate
from dra_gpu_driver.cli.status import status
from dra_gpu_driver.cli.webhook import webhook
from dra_gpu_driver.cli.why import why
from dra_gpu_driver.model.errors import DriverError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (DriverError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[plugin, webhook, dashboard, status, why, doctor, convert, simulate, lab, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="dra-gpu-driver")
def main() -> None:
    """Share NVIDIA GPUs on Kubernetes, through Dynamic Resource Allocation."""


def kubectl_gpu() -> None:
    """`kubectl gpu`: the same commands, and `status` where none is named."""
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version")):
        arguments.insert(0, "status")
    main(arguments, prog_name="kubectl gpu")
