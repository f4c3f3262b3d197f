"""`convert`, on files as people keep them."""

import json
import re

import pytest
import yaml
from click.testing import CliRunner

from dra_gpu_driver.cli.main import main

from support.admission import deployment, old, old_pod
from support.manifests import DRIVER, claim, device_class, opaque, request

UNTOUCHED = """\
apiVersion:   v1   # odd spacing
kind: ConfigMap
data: {a: 'b', mode: 0644}
"""
WORKLOAD = """\
# The trainer.
apiVersion: batch/v1
kind: CronJob
metadata:
    name: trainer  # nightly
    namespace: team
    labels: {debug: "no"}
spec:
    suspend: no
    jobTemplate:
        spec:
            template:
                spec:
                    containers:
                    # about the first
                    - name: "on"
                      args:
                      - |
                        echo 'größe'

                        --- not a separator # nor a comment
                      env:
                      - name: A  # about A
                        value: "1"
                      resources: &small
                          limits:
                              memory: 1Gi  # of the host
                              # above the amount
                              aliyun.com/gpu-mem: 3  # beside the amount
                    # about the second
                    - name: second
                      resources: *small
                    volumes:
                    - secret: {defaultMode: 0644}
                      name: v
# The end.
"""
FILE = f"---\n{UNTOUCHED}---\n\n--- # empty\n# only a comment\n---\n{WORKLOAD}---\n"
NVIDIA = "gpu.nvidia.com"


@pytest.fixture
def run(tmp_path):
    def invoke(content, *flags):
        path = tmp_path / "in.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(main, ["convert", str(path), *flags])

    return invoke


def loaded(result):
    assert result.exit_code == 0, result.output
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def test_only_what_must_change_does(run):
    result = run(FILE)

    _, template, job = loaded(result)
    pod = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    assert template["metadata"] == {
        "name": pod["resourceClaims"][0]["resourceClaimTemplateName"],
        "namespace": "team",
    }
    assert [each["resources"] for each in pod["containers"]] == [
        {"limits": {"memory": "1Gi"}, "claims": [{"name": "converted-gpu", "request": name}]}
        for name in ("on", "second")
    ]
    assert result.stdout.startswith(FILE[: FILE.index("apiVersion: batch")])
    kept = [line for line in WORKLOAD.splitlines() if not re.search(r"#|small", line)]
    assert [line for line in kept if line not in result.stdout.splitlines()] == []
    assert re.findall("# .*", result.stdout) == re.findall("# .*", FILE)
    assert re.search(r"# about the second\n *- name: second\n", result.stdout)
    assert result.stdout.endswith("# The end.\n---\n")


def test_a_second_run_changes_nothing(run):
    once = run(FILE).stdout

    assert run(once).stdout == once


@pytest.mark.parametrize(
    "saved", [FILE.replace("\n", "\r\n"), "\ufeff" + FILE, "\ufeff" + FILE.replace("\n", "\r\n")]
)
def test_line_ends_and_a_byte_order_mark_make_no_difference(run, saved):
    assert run(saved).stdout == run(FILE).stdout


def test_merge_keys_lists_json_and_unknown_kinds(run):
    merged = """\
kind: Pod
metadata: {name: p}
x: &base {name: a, resources: {limits: {nvidia.com/gpu: 1}}}
spec:
  containers:
    - <<: *base
      name: b
"""
    pod = old_pod(old(gpu=1))
    custom = {"kind": "PyTorchJob", "spec": {role: {"template": {"spec": pod["spec"]}} for role in "ab"}}
    listing = {"apiVersion": "v1", "kind": "List", "items": [deployment(pod), custom]}

    _, converted = loaded(run(merged))
    *templates, listed = loaded(run(json.dumps(listing, indent=2)))

    assert converted["spec"]["containers"] == [
        {"name": "b", "resources": {"claims": [{"name": "converted-gpu", "request": "b"}]}}
    ]
    assert converted["x"]["resources"] == {"limits": {"nvidia.com/gpu": 1}}
    assert (len(templates), json.dumps(listed).count("resourceClaimTemplateName")) == (2, 3)


def test_flags_stand_in_for_the_cluster(run):
    pod = old_pod(old(percentage=50, exclusive_cores=2))

    gpu, _, converted = loaded(run(json.dumps(pod), "--gpu-memory=14910Mi, 22588Mi", "--threads-per-core=2"))

    sizes = gpu["spec"]["spec"]["devices"]["requests"][0]["firstAvailable"]
    assert [each["capacity"]["requests"]["memory"] for each in sizes] == ["7455Mi", "11294Mi"]
    assert converted["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "4"}


def test_what_is_left_behind_is_told(run):
    quota = {"kind": "ResourceQuota", "spec": {"hard": {"requests.nvidia.com/gpu": 0}}}
    service = {"kind": "InferenceService", "spec": {"model": {"resources": old(gpu=1)["resources"]}}}

    result = run(yaml.safe_dump_all([quota, service]))

    assert loaded(result) == [quota, service]
    assert "do not count against its quota on requests.nvidia.com/gpu" in result.stderr
    assert "nvidia.com/gpu is left as it is" in result.stderr


def test_nvidias_claims_and_classes(run):
    expression = f"device.attributes['{NVIDIA}'].productName != \"not {NVIDIA}\""
    default = opaque({"kind": "GpuConfig", "sharing": {"strategy": "TimeSlicing"}}, driver=NVIDIA)
    item = claim(
        "c",
        {
            "name": "a",
            "deviceClassName": "mig.nvidia.com",
            "selectors": [{"cel": {"expression": expression}}],
        },
        {"name": "nic", "deviceClassName": "nic.example"},
        constraints=[{"matchAttribute": f"{NVIDIA}/parentUUID"}],
        config=[default],
    ) | {"apiVersion": "resource.k8s.io/v1beta1"}
    narrow = f'device.driver == "{NVIDIA}" && device.attributes["{NVIDIA}"].type == "gpu"'

    result = run(yaml.safe_dump_all([item, device_class("mine", narrow)]))

    renamed = expression.replace(NVIDIA, DRIVER, 1)
    assert loaded(result) == [
        claim(
            "c",
            request("a", device_class="mig.dra.internal", where=renamed),
            request("nic", device_class="nic.example"),
            constraints=[{"matchAttribute": f"{DRIVER}/parentUUID"}],
        ),
        device_class("mine", narrow.replace(NVIDIA, DRIVER)),
    ]
    assert "default time slicing" in result.stderr


def test_a_claim_on_a_home_made_class_has_its_constraints_rewritten(run):
    def tied(driver):
        return claim(
            "c", request(device_class="mine"), constraints=[{"matchAttribute": f"{driver}/parentUUID"}]
        )

    assert loaded(run(yaml.safe_dump(tied(NVIDIA)))) == [tied(DRIVER)]


def test_a_quota_on_nvidias_class_is_warned_of(run):
    limited = f"{NVIDIA}.deviceclass.resource.k8s.io/devices"

    result = run(yaml.safe_dump({"kind": "ResourceQuota", "spec": {"hard": {limited: 2}}}))

    assert f"do not count against its quota on {limited}" in result.stderr


def nvidias(*config, **fields):
    return yaml.safe_dump(claim("c", request(**{"device_class": NVIDIA, **fields}), config=list(config)))


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (nvidias(opaque({"sharing": {"strategy": "MPS"}}, driver=NVIDIA)), "sets MPS"),
        (nvidias(opaque({"sharing": {"strategy": "MPS"}}, driver=NVIDIA), device_class="mine"), "sets MPS"),
        (nvidias().replace("io/v1", "io/v1alpha2"), "Write the claim anew"),
        (nvidias(shares=1), "`shares` come with no memory"),
        (nvidias(memory=4096), "4096 bytes"),
        (nvidias(device_class=f"vfio.{NVIDIA}"), "virtual machines"),
        (nvidias(where=f'device.attributes["{NVIDIA}"].gpuModuleID == 1'), "only NVIDIA's driver publishes"),
        (yaml.safe_dump(device_class("c", f'device.driver == "{NVIDIA}"')), "placeholder"),
        (
            FILE + json.dumps(old_pod(old(vcuda_core=150))),
            f"line {len(FILE.splitlines()) + 1}: container main",
        ),
        (UNTOUCHED + "---\na: 1\n\tb: 2\n", "on line 6"),
        ("a: 1\na: 2\n", "duplicate key"),
        ("kind: Pod\n{{- if .Values.x }}\n", "rendered first"),
        ("just words\n", "not a Kubernetes object"),
        ("spec: {containers: [7]}\n", "wrong type"),
        (FILE.encode("utf-16"), "Save it as UTF-8"),
        ("a: " + "[" * 300 + "]" * 300, "nested more than"),
        (ALIAS_BOMB, "aliases expand"),
        ("#" * (5 << 20), "over 4 MiB"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_refusal_names_its_cause_and_writes_nothing(run, tmp_path, content, words):
    result = run(content, "--in-place")

    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr
    assert (tmp_path / "in.yaml").read_bytes() == (
        content if isinstance(content, bytes) else content.encode()
    )


def test_in_place(run, tmp_path):
    expected = run(FILE).stdout

    assert run(FILE, "--in-place").stdout == ""
    assert (tmp_path / "in.yaml").read_text(encoding="utf-8") == expected
