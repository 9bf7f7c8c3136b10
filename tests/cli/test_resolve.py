import json

from ..support import gpus
from ..support.machine import CUDA_IMAGE, NVD

A, B = gpus.t4(0).uuid, gpus.t4(1).uuid
RESERVED = f"DOCKER_RESOURCE_GPU_T4={A}"


def test_it_foretells_what_the_runtime_does_and_changes_nothing(node):
    node.create(RESERVED)
    bundle = node.bundle(RESERVED, *CUDA_IMAGE)

    def everything():
        return {path: path.stat().st_mtime_ns for path in node.folder.rglob("*") if not path.is_symlink()}

    before = everything()
    report = json.loads(node.cli("resolve", bundle, "--json").stdout)
    text = node.cli("resolve", bundle / "config.json").stdout
    assert everything() == before
    assert (report["route"], report["gpus"]) == ("cdi", node.create_from(bundle).visible)
    assert f"{NVD}={B}" in text and "which is held by" in " ".join(text.split())


def test_a_refusal_is_a_finding(node):
    result = node.cli("resolve", node.bundle("DOCKER_RESOURCE_GPU_T4=all"), "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["route"] == "refused"


def test_a_missing_bundle_is_one_line(node):
    result = node.cli("resolve", "/no/such")
    assert (result.exit_code, result.stderr) == (1, "error: /no/such/config.json does not exist; check the path\n")
