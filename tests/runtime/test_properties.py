import json

from hypothesis import given
from hypothesis import strategies as st

from swarmhook.base import fastjson, ids
from swarmhook.base.errors import SwarmhookError
from swarmhook.runtime import decide, snapshot, spec
from swarmhook.runtime.container import Container
from swarmhook.runtime.leases import LeaseBook
from swarmhook.runtime.wrapper import RuncCall

from ..support import gpus
from ..support.machine import sample_spec
from ..support.strategies import JSON, TEXT, damaged
from ..support.tables import device, pool

A = gpus.t4(0).uuid
ANY = ids.ANY_GPU


@given(JSON)
def test_the_fast_json_agrees_with_the_standard_one(value):
    assert fastjson.loads(json.dumps(value).encode()) == json.loads(fastjson.dumps(value)) == value


def snapshot_of_one_t4():
    facts = snapshot.empty()
    facts.update(cuda="12.4", driver="550", cards={A: device(A)}, gpu_variables=[ANY], pools={ANY: pool([A])})
    edits = {"deviceNodes": [{"path": "/dev/null"}], "mounts": [{"hostPath": "/", "containerPath": "/x"}]}
    facts["cdi"].update(devices={A: {"file": "f", "edits": edits}}, common={"f": {}})
    return facts


def decided(env, **fields):
    document = spec.parse(json.dumps(sample_spec(*map("=".join, env.items()), **fields)).encode(), "f")
    container = Container("/absent", "id", "/absent/bundle", document)
    decide.decide(container, snapshot_of_one_t4(), LeaseBook("/absent", read_only=True))
    return spec.environment(document)


_OBJECTS = st.dictionaries(st.sampled_from(["path", "source", "destination", "major", "minor", "type"]), JSON)


@given(
    reservation=st.sampled_from([A, A[:12], "1", f"{A}::1"]),
    mounts=st.lists(_OBJECTS, max_size=3),
    hooks=st.lists(_OBJECTS, max_size=3),
    nodes=st.lists(_OBJECTS, max_size=3),
    annotations=st.dictionaries(TEXT | st.just("cdi.k8s.io/x"), JSON, max_size=3),
)
def test_a_reservation_gets_its_gpu_whatever_else_the_spec_holds(reservation, mounts, hooks, nodes, annotations):
    fields = {"mounts": mounts, "hooks": {"prestart": hooks}, "linux": {"devices": nodes}, "annotations": annotations}
    assert decided({ANY: reservation}, **fields)["NVIDIA_VISIBLE_DEVICES"] == A


@given(
    value=damaged([A, f"{A}::1,{A[:9]}", "1"]),
    others=st.dictionaries(
        st.sampled_from(["DOCKER_RESOURCE_X", "NVIDIA_REQUIRE_CUDA", "CUDA_VERSION", "CUDA_VISIBLE_DEVICES"]),
        damaged([A, "1", "cuda>=13.0 brand=tesla,driver<551", "13.0"]),
    ),
)
def test_any_variables_give_the_nodes_gpu_or_a_one_line_refusal(value, others):
    try:
        env = decided({ANY: value, **others})
    except SwarmhookError as error:
        assert str(error).isprintable() and len(str(error)) < 2000
    else:
        assert env.get("NVIDIA_VISIBLE_DEVICES") == (None if ids.is_amd(value.strip()) else A)


@given(st.lists(st.sampled_from(["create", "-b", "--bundle=", "--", "-", "--log", ""]) | TEXT))
def test_any_runc_command_line_is_read(arguments):
    call = RuncCall(arguments)
    assert call.bundle and (not call.creates or call.verb in arguments)
