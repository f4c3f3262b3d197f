"""Options and value types that commands have in common."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from dra_gpu_driver.model.names import is_dns_subdomain

Command = TypeVar("Command", bound=Callable[..., Any])


def option(flag: str, *aliases: str, **settings: Any) -> Callable[[Command], Command]:
    """A flag with its environment variable: `--node-name` is also DRA_GPU_NODE_NAME."""
    variable = "DRA_GPU_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *aliases, envvar=variable, show_envvar=True, show_default=True, **settings)


def all_of(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for each in reversed(options):
            command = each(command)
        return command

    return decorate


def kubeconfig_option() -> Callable[[Command], Command]:
    help_text = "Else $KUBECONFIG, the pod's service account, or ~/.kube/config."
    return option("--kubeconfig", type=_kubeconfig, metavar="FILE", help=help_text)


def gpus_option(default: str, also: str = "") -> Callable[[Command], Command]:
    return option(
        "--gpus",
        default=default,
        help="Of t4, a10, a100, h100, h100pcie and gb10, with counts and MIG instances: "
        f"h100x8,a100/3g+2g. {also}",
    )


def output_option() -> Callable[[Command], Command]:
    return option(
        "--output", "-o", type=click.Choice(["text", "json"]), default="text", help="Report format."
    )


def absolute_path(text: str | Path) -> Path:
    """Links are kept: a path may be the host's, and mean something else in this process's container."""
    if not text:
        raise ValueError("the path is empty")
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def _kubeconfig(text: str | Path) -> Path:
    if not (path := absolute_path(text)).exists():
        raise ValueError(f"{path} does not exist. Correct the path, or leave it out to use kubectl's.")
    return path


def node_name(text: str) -> str:
    if not is_dns_subdomain(text):
        raise ValueError(f"{text!r} cannot be a node's name. Give it as `kubectl get nodes` shows it.")
    return text


def address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{text!r} is not an address such as :8080, 127.0.0.1:8080 or [::1]:8080")
    return host.strip("[]"), int(port)
