import json

from hypothesis import given
from hypothesis import strategies as st

from swarmhook.runtime import decide, fastjson, snapshot, spec
from swarmhook.runtime.assign import Holdings
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.resolver import read_requests
from swarmhook.runtime.runc_args import RuncCall

from ..support import gpus
from ..support.machine import sample_spec
from ..support.strategies import JSON, TEXT, damaged

A = gpus.t4(0).uuid


@given(JSON)
def test_the_fast_json_agrees_with_the_standard_one(value):
    assert fastjson.loads(json.dumps(value).encode()) == json.loads(fastjson.dumps(value)) == value


@given(
    env=st.dictionaries(
        st.sampled_from(["DOCKER_RESOURCE_GPU", "DOCKER_RESOURCE_X", "NVIDIA_REQUIRE_CUDA", "CUDA_VERSION"]),
        damaged([A, f"{A}::1,{A[:9]}", "1", "cuda>=13.0 brand=tesla,driver<551", "13.0"]) | st.just(A),
    ),
    field=st.sampled_from(["mounts", "hooks", "linux", "annotations"]),
    value=JSON | st.fixed_dictionaries({"devices": st.lists(st.dictionaries(st.just("path"), JSON))}),
)
def test_any_spec_gets_a_known_gpu_or_a_one_line_refusal(env, field, value):
    known = snapshot.empty()
    known.update(cuda="12.4", driver="550", gpus={A: {"brand": "tesla", "arch": "7.5", "partitioned": False}})
    known["settings"]["gpu_variables"], known["pools"] = ["DOCKER_RESOURCE_GPU"], {"DOCKER_RESOURCE_GPU": [A]}
    edits = {"deviceNodes": [{"path": "/dev/null"}], "mounts": [{"hostPath": "/", "containerPath": "/x"}]}
    known["cdi"].update(devices={A: {"file": "f", "edits": edits}}, common={"f": {}})
    try:
        document = spec.parse(json.dumps(sample_spec(*map("=".join, env.items()), **{field: value})).encode(), "f")
        if requests := read_requests(spec.environment(document), known):
            decide.with_reservation(document, requests, Holdings({}), known, "", "create")
            assert spec.environment(document)["NVIDIA_VISIBLE_DEVICES"] == A
    except SwarmhookError as error:
        assert str(error).isprintable() and len(str(error)) < 2000


@given(st.lists(st.sampled_from(["create", "-b", "--bundle=", "--", "-", "--log", ""]) | TEXT))
def test_any_runc_command_line_is_read(arguments):
    call = RuncCall(arguments)
    assert call.bundle and (not call.creates or call.verb in arguments)
