"""`status`."""

from typing import Any

import click

from dra_gpu_driver.cli.cluster_options import Connection, report_options
from dra_gpu_driver.cli.options import node_name, option


@click.command()
@option("--by", type=click.Choice(["gpu", "node", "pod", "namespace"]), default="gpu", help="A row for each.")
@option("--all-namespaces", "-A", is_flag=True, help="With --by pod: the pods of every namespace.")
@option("--selector", "-l", metavar="LABELS", help="Only the pods, namespaces or nodes with these labels.")
@option("--node", type=node_name, metavar="NAME", help="Only this node.")
@option("--no-headers", is_flag=True, help="Only the rows.")
@option("--no-use", is_flag=True, help="Do not ask the nodes for live use.")
@option("--watch", "-w", is_flag=True, help="Print the report again whenever it changes.")
@report_options()
def status(
    by: str,
    all_namespaces: bool,
    selector: str | None,
    node: str | None,
    no_headers: bool,
    no_use: bool,
    watch: bool,
    namespace: str | None,
    output: str,
    **connection: Any,
) -> None:
    """Show who holds which GPUs and CPU pools.

    RESERVED is what the scheduler holds, and decides what is free. EFFECTIVE is what containers can use at
    the same time. USED is what the nodes measure.
    """
    from dra_gpu_driver.cli.status_report import Choice, accounts, print_status, report

    cluster = Connection(**connection)
    home = cluster.namespace(namespace)
    # Like kubectl, list the pods of one namespace, and everything else in full.
    only = "" if all_namespaces else home if by == "pod" else namespace or ""
    choice = Choice(by, only, node or "", selector or "")
    shown = None
    for account in accounts(cluster, home, choice, with_use=not no_use, watch=watch):
        current = report(cluster, account, choice, output)
        if current != shown:
            print_status(current, output, headers=not no_headers)
            shown = current
            if watch:
                click.echo()
