"""The `dra-gpu-driver` command. Each subcommand imports what it needs only when it runs."""

import sys
from importlib import import_module
from typing import Any

import click

from dra_gpu_driver.model.errors import DriverError

# Each is the function of that name in the module of that name.
_COMMANDS = (
    "demo",
    "status",
    "why",
    "doctor",
    "convert",
    "dashboard",
    "plugin",
    "webhook",
    "lab",
    "simulate",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return (
            getattr(import_module(f"{__package__}.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None
        )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (DriverError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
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
