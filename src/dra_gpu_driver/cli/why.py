"""`why`."""

from typing import Any

import click

from dra_gpu_driver.cli.cluster_options import Connection, report_options
from dra_gpu_driver.cli.options import node_name, option
from dra_gpu_driver.model.names import is_dns_subdomain


def _pod_name(text: str) -> str:
    name = text.removeprefix("pods/").removeprefix("pod/")
    if not is_dns_subdomain(name):
        raise ValueError(f"{text!r} cannot be a pod's name. Give the name alone, and its namespace with -n.")
    return name


@click.command(short_help="Explain why a pod waits, or show what it holds.")
@click.argument("pod", type=_pod_name)
@option("--node", type=node_name, metavar="NAME", help="Show the findings on this node only.")
@report_options()
def why(pod: str, node: str | None, namespace: str | None, output: str, **connection: Any) -> None:
    """Explain why POD waits, by request and node; or show what it holds."""
    from dra_gpu_driver.cli.why_report import explain

    cluster = Connection(**connection)
    explain(cluster, cluster.namespace(namespace), pod, node, output)
