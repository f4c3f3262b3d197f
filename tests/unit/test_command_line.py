"""What the commands say and do before they reach a cluster."""

import os
import socket
import subprocess
import sys

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from dra_gpu_driver.cli.main import command_first

from support.kubeconfig import write_kubeconfig
from support.plugin import COMMAND


def refusal(*arguments, command=COMMAND, **environment):
    """In a session of its own, so that a prompt cannot reach the terminal."""
    done = subprocess.run(
        [*command, *arguments],
        env=os.environ | {"KUBECONFIG": "/nonexistent"} | environment,
        input="",
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr


def test_the_dashboard_asks_for_no_pass_phrase(tmp_path):
    issued = trustme.CA().issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    locked = serialization.BestAvailableEncryption(b"secret")
    (tmp_path / "key").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    )

    said = refusal("dashboard", f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key")

    assert "its unencrypted key" in said
    assert "pass phrase" not in said


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("", "status"),
        ("--help", "--help"),
        ("why status", "why status"),
        ("-n default why share", "why -n default share"),
        ("--context x doctor", "doctor --context x"),
        ("--context=x doctor --node lab", "doctor --context=x --node lab"),
        ("--this-node doctor", "doctor --this-node"),
        ("--node lab", "status --node lab"),
        ("--context lab -n demo why share", "why --context lab -n demo share"),
        ("-An demo", "status -An demo"),
        ("-nadmin why share", "why -nadmin share"),
        ("-A status", "status -A"),
    ],
)
def test_flags_may_come_before_the_command(typed, meant):
    assert command_first(typed.split()) == meant.split()


@pytest.fixture
def kubeconfig(tmp_path):
    """Its server's port is held, and nothing listens there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield str(write_kubeconfig(tmp_path / "kubeconfig", f"https://127.0.0.1:{held.getsockname()[1]}"))


@pytest.mark.parametrize("command", ["status", "doctor"])
def test_a_cluster_that_cannot_be_found_names_the_fix(kubeconfig, command):
    wrong_context = refusal(command, "--context=nope", KUBECONFIG=kubeconfig)

    assert "no context nope" in wrong_context
    assert "kubectl config get-contexts" in wrong_context
    assert "nope does not exist" in refusal(command, "--kubeconfig=nope")
    assert "lab run" in refusal(command)


def test_a_dead_api_server_names_the_fix(kubeconfig):
    said = refusal("status", KUBECONFIG=kubeconfig)

    assert "Connection refused. Check that it runs" in said
    assert "HTTPSConnection" not in said


def test_the_lab_says_that_its_packages_are_missing(tmp_path):
    without = "import sys; sys.modules['rich'] = None; from dra_gpu_driver.cli.main import main; main()"

    assert "pipx install" in refusal(
        "lab", "up", f"--lab-dir={tmp_path}", command=[sys.executable, "-c", without]
    )


@pytest.mark.parametrize("group", [[], ["lab"]])
def test_no_summary_is_cut_short(group):
    commands = subprocess.check_output([*COMMAND, *group, "--help"], text=True).partition("Commands:")[2]

    assert commands
    assert "..." not in commands
