"""`webhook`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dra_gpu_driver.cli.config_file import load_config_file
from dra_gpu_driver.cli.options import Command, address, option
from dra_gpu_driver.model.names import is_dns_label

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def gpushare_unit_option() -> Callable[[Command], Command]:
    units = click.Choice(["GiB", "MiB"], case_sensitive=False)
    help_text = "Of aliyun.com/gpu-mem: as gpushare's --memory-unit was set."
    return option("--gpushare-unit", default="GiB", type=units, metavar="GiB|MiB", help=help_text)


def _namespace(text: str) -> str:
    if not is_dns_label(text):
        raise ValueError(f"{text!r} cannot be a namespace's name")
    return text


@click.command()
@option("--address", default=":8443", type=address, metavar="[HOST]:PORT", help="Where to serve HTTPS.")
@option("--tls-cert", required=True, type=_FILE, help="The certificate, as PEM. Read again when it changes.")
@option("--tls-key", required=True, type=_FILE, help="Its key.")
@option("--kubeconfig", type=_FILE, help="Else $KUBECONFIG, the pod's service account, or ~/.kube/config.")
@option(
    "--namespace",
    default="kube-system",
    type=_namespace,
    metavar="NAME",
    help="Where to make the dry runs that show which feature gates are on.",
)
@gpushare_unit_option()
@option(
    "--keep-templates-seconds",
    default=60,
    type=click.IntRange(min=3),
    help="The least time from a converted pod's creation until its unused template is deleted.",
)
@option(
    "--log-level",
    default="info",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    help="The least severe messages to log.",
)
@option(
    "--config",
    type=_FILE,
    is_eager=True,
    expose_value=False,
    callback=load_config_file,
    help="A YAML file with any of these settings, in camelCase.",
)
def webhook(log_level: str, **settings: Any) -> None:
    """Run the admission server: convert old pods, and correct and check claims."""
    from dra_gpu_driver.admission.server import Settings, Webhook

    logging.basicConfig(level=logging.ERROR, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("dra_gpu_driver").setLevel(log_level.upper())
    Webhook(Settings(**settings)).run()
