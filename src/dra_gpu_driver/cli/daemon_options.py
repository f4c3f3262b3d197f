"""What the commands that run as servers have in common."""

import logging
from pathlib import Path

import click

from dra_gpu_driver.cli.config_file import load_config_file
from dra_gpu_driver.cli.options import Command, all_of, kubeconfig_option, option

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def daemon_options(command: Command) -> Command:
    log_level = option(
        "--log-level",
        default="info",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        help="The least severe messages to log.",
    )
    config = option(
        "--config",
        type=FILE,
        is_eager=True,
        expose_value=False,
        callback=load_config_file,
        help="A YAML file with any of these settings, in camelCase.",
    )
    return all_of(kubeconfig_option(), log_level, config)(command)


def start_logging(level: str) -> None:
    logging.basicConfig(level=logging.ERROR, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("dra_gpu_driver").setLevel(level.upper())
