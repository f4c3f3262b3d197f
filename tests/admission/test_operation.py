"""The chart's webhook through upgrades and outages, and the server under bad input."""

import http.client
import json
import socket
import ssl
import subprocess
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
import trustme

from dra_gpu_driver.admission import pod_review
from dra_gpu_driver.admission.http import MAX_BODY_BYTES, MAX_IN_FLIGHT
from dra_gpu_driver.admission.pod_review import PodReviewer
from dra_gpu_driver.admission.templates import Templates
from dra_gpu_driver.admission.view import ClusterView
from dra_gpu_driver.kube.api import Api
from dra_gpu_driver.lab.commands import wait_for
from dra_gpu_driver.model.errors import DriverError

from support.admission import SHARED, WEBHOOK, as_template, dry_run, from_templates, old, old_pod, submit
from support.doctor import doctor
from support.examples import REPOSITORY
from support.manifests import claim, container, pod, request, workload
from support.plugin import COMMAND
from support.programs import free_port

SYSTEM = "--namespace=kube-system"
UPGRADE = ("helm", "upgrade", "dra-gpu-driver", str(REPOSITORY / "deploy/chart"), SYSTEM, "--reuse-values")
PODS = ("pods", SYSTEM, "--selector=app.kubernetes.io/component=webhook")


class Server:
    """A webhook process of the test's own, which the API server does not call."""

    def __init__(self, directory):
        self.cert, self.key = directory / "tls.crt", directory / "tls.key"
        self.context = self.rotate()
        self.port = free_port()

    def rotate(self):
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_pem.write_to_path(self.key)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def connect(self):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self.context, timeout=30)

    def call(self, path, body=None, **headers):
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def is_ready(self):
        with suppress(OSError):
            return self.call("/readyz")[0] == 200


@pytest.fixture(scope="module")
def server(lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("webhook")
    created = Server(directory)
    config = directory / "config.yaml"
    lines = [
        "\ufeff# mine",
        "---",
        "---",
        "gpushareUnit: MiB",
        "---",
        f"address: 127.0.0.1:{created.port}",
        "",
    ]
    config.write_bytes("\r\n".join(lines).encode())
    flags = [f"--tls-cert={created.cert}", f"--tls-key={created.key}", f"--config={config}"]
    with subprocess.Popen([*COMMAND, "webhook", *flags], env=lab.environment()) as process:
        try:
            wait_for("the webhook", created.is_ready)
            yield created
        finally:
            process.terminate()
    assert process.returncode == 0


def review(item, namespace="default"):
    asked = {"uid": "1", "kind": {"kind": "Pod"}, "namespace": namespace, "dryRun": True, "object": item}
    return json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": asked})


def test_the_server_checks_the_label_and_reads_its_config(server, converting):
    item = old_pod(old(gpu_mem=2 << 20))

    _, elsewhere = server.call("/mutate", review(item))
    _, here = server.call("/mutate", review(item, converting.name))

    assert json.loads(elsewhere)["response"] == {"uid": "1", "allowed": True}
    assert "a plain number of MiB" in json.loads(here)["response"]["status"]["message"]
    assert 'dra_gpu_admission_reviews_total{hook="mutate",outcome="refused"} 1' in server.call("/metrics")[1]


def test_malformed_and_oversized_reviews_are_refused(server):
    for body in (
        b"",
        b"\xff\xfe\xfd",
        "[]",
        "{}",
        "[" * 100_000,
        review([1]),
        review({"spec": {"containers": [7]}}),
        review(old_pod(old()), "../secrets"),
    ):
        status, text = server.call("/mutate", body)
        assert (status, text[:33]) == (400, "not a well-formed AdmissionReview")
    # No body follows, so only a refusal that does not wait for one can arrive.
    assert server.call("/validate", b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})[0] == 413
    assert server.call("/mutate", review(old_pod(old())))[0] == 200


def test_a_flood_is_turned_away_and_stalled_reviews_are_dropped(server):
    stalled = [server.connect() for _ in range(MAX_IN_FLIGHT + 1)]
    for connection in stalled:
        connection.connect()
    for connection in stalled:
        connection.request("POST", "/mutate", b"{", {"Content-Length": "100"})

    assert {connection.getresponse().status for connection in stalled} == {408, 429}
    for connection in stalled:
        connection.close()
    assert server.call("/mutate", review(old_pod(old())))[0] == 200


def test_a_new_certificate_is_served_and_a_broken_one_is_not(server):
    server.key.write_text("half a key")
    failed = subprocess.run(
        [*COMMAND, "webhook", f"--tls-cert={server.cert}", f"--tls-key={server.key}"],
        capture_output=True,
        text=True,
    )
    assert "Give a certificate and its unencrypted key" in failed.stderr
    assert server.is_ready()

    earlier, server.context = server.context, server.rotate()

    wait_for("the new certificate", server.is_ready)
    with socket.create_connection(("127.0.0.1", server.port)) as raw, pytest.raises(ssl.SSLError):
        earlier.wrap_socket(raw, server_hostname="127.0.0.1")


def test_a_sweep_spares_a_template_that_was_just_used_again(space, monkeypatch):
    api = Api(space.cluster.directory.kubeconfig)
    view = ClusterView(api, space.name)
    # With no label, so that the lab's own webhook leaves it alone.
    stored, _ = submit(space, as_template(claim("converted-x", request())))
    stored["metadata"]["labels"] = {"dra.internal/converted": "true"}
    monkeypatch.setattr(view.templates, "values", lambda: [stored])
    templates = Templates(api, view, keep_seconds=600)

    templates.ensure(space.name, "converted-x", stored["spec"]["spec"])
    templates.sweep()

    (spared,) = space.get("resourceclaimtemplates")["items"]
    stored["metadata"]["resourceVersion"] = spared["metadata"]["resourceVersion"]
    templates.sweep()
    assert space.get("resourceclaimtemplates")["items"] == []


def test_a_controllers_pod_waits_for_a_template_that_comes_just_after_it(space, monkeypatch):
    api = Api(space.cluster.directory.kubeconfig)
    view = ClusterView(api, space.name)
    reviewer = PodReviewer(view, Templates(api, view, keep_seconds=600), "GiB")
    item = from_templates(pod("late"))
    late = as_template(claim("late", request(device_class=SHARED, cpu="250m")))
    (warning,) = reviewer.mutate(item, space.name, dry_run=True)
    item["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet"}]
    monkeypatch.setattr(
        pod_review, "time", SimpleNamespace(monotonic=float, sleep=lambda _: space.create(late))
    )

    assert reviewer.mutate(item, space.name, dry_run=True) == []

    assert "does not exist yet" in warning
    assert item["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "250m"}


def test_it_may_write_only_its_own_templates(space):
    as_webhook = f"--as=system:serviceaccount:kube-system:{WEBHOOK}"
    space.create(as_template(claim("mine", request())))

    with pytest.raises(DriverError, match="only the templates of converted pods"):
        space.kubectl("delete", "resourceclaimtemplate/mine", as_webhook)
    with pytest.raises(DriverError, match="Forbidden"):
        space.kubectl("get", "secrets", as_webhook)


def test_an_upgrade_renews_the_certificate_under_the_same_ca(lab, converting):
    before = lab.get(f"secret/{WEBHOOK}", SYSTEM)["data"]
    pods = {each["metadata"]["uid"] for each in lab.get(*PODS)["items"]}

    lab.run(*UPGRADE)

    after = lab.get(f"secret/{WEBHOOK}", SYSTEM)["data"]
    assert (after["ca.crt"] == before["ca.crt"], after["tls.crt"] == before["tls.crt"]) == (True, False)
    assert {each["metadata"]["uid"] for each in lab.get(*PODS)["items"]} == pods
    assert len(pods) == 2
    # A change to a pod makes the kubelet update its mounted Secret now, not within the minute.
    lab.kubectl("annotate", *PODS, "example.com/nudge=1")
    logs = ("logs", *PODS[1:], "--tail=-1")
    wait_for("both to reload", lambda: lab.kubectl(*logs).count("serving a certificate") == 4)
    assert "resourceClaims" in dry_run(converting, old_pod(old(gpu=1)))[0]["spec"]


def test_doctor_skips_the_webhook_for_one_who_may_not_read_it(space, lab, tmp_path):
    space.kubectl("create", "serviceaccount", "viewer")
    binding = ("--clusterrole=dra-gpu-driver-viewer", f"--serviceaccount={space.name}:viewer")
    lab.kubectl("create", "clusterrolebinding", space.name, *binding)
    config = json.loads(lab.kubectl("config", "view", "--flatten", "--minify", "--output=json"))
    config["users"][0]["user"] = {"token": space.kubectl("create", "token", "viewer").strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))

    done = doctor(lab, f"--kubeconfig={tmp_path}/kubeconfig")

    assert (done.returncode, done.stderr) == (0, "")
    assert "The webhook is not checked" in done.stdout
    assert "The webhook is ready" in doctor(lab).stdout


def test_an_outage_blocks_only_what_is_for_these_drivers(lab, converting):
    space = converting
    space.run(*workload("running", request(memory="1Gi")))
    lab.kubectl("scale", SYSTEM, f"deployment/{WEBHOOK}", "--replicas=0")
    wait_for("the outage", lambda: not lab.get(*PODS)["items"])

    space.create(old_pod(old(cpu="10m", gpu=0, gpu_mem=0), name="plain"))
    space.create(claim("nic", request(device_class="nic.example")), pod("nic", container("main", "nic")))
    assert space.view("plain").gpus == []
    space.kubectl("label", "resourceclaim/running", "team=a")
    space.kubectl("delete", "pod/running", "resourceclaim/running", "--timeout=60s")
    for item in (old_pod(old(gpu_mem=1)), claim("gpu", request())):
        with pytest.raises(DriverError, match="failed calling webhook"):
            space.create(item)
    examined = doctor(lab)
    assert examined.returncode == 1
    assert "No pod of the webhook is ready" in examined.stdout

    # What was stored before the webhook came can still be applied.
    lab.kubectl(
        "delete", f"mutatingwebhookconfiguration/{WEBHOOK}", f"validatingwebhookconfiguration/{WEBHOOK}"
    )
    early = claim("early", request(count=3, memory="1Gi"), request("wrong", memory=4096))
    wait_for("the hooks to go", lambda: space.kubectl("apply", "-f-", stdin=json.dumps(early)))
    lab.run(*UPGRADE)
    lab.kubectl(
        "wait", SYSTEM, f"deployment/{WEBHOOK}", "--for=jsonpath={.status.readyReplicas}=2", "--timeout=120s"
    )
    wait_for("the webhook", lambda: "memory" in dry_run_or_nothing(space, claim("x", request(compute=5))))
    early["metadata"]["labels"] = {"team": "a"}
    assert len(submit(space, early, verb="apply")[0]["spec"]["devices"]["requests"]) == 2


def dry_run_or_nothing(space, item):
    with suppress(AssertionError):
        return dry_run(space, item)[1]
    return ""
