import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmhook.swarm import constraints, state

from ..support import api

WORD = st.text("abAB1._-", min_size=1, max_size=2)
SPACE = st.sampled_from(["", " ", "  "])
KEYS = ["node.hostname", "Node.Role", "node.labels.zone", "NODE.LABELS.zone", "engine.labels.zone"]


def node_with(value):
    raw = api.node(value, {}, labels={"zone": value})
    raw["Spec"]["Role"] = value
    raw["Description"]["Engine"]["Labels"]["zone"] = value
    return state.build([raw], [], []).nodes[0]


@pytest.mark.parametrize(
    ("constraint", "violation"),
    [
        ("node.labels.absent!=x", ""),
        ("node.labels.ZONE==eu", "it has no such label"),
        ("node.platform.arch==aarch64", "it has x86_64"),
        ("node.ip==nowhere", "it has 192.0.2.7"),
        ("node.colour!=red", "swarm knows no node.colour"),
        ("node.labels.zone", "it has neither == nor !="),
    ],
)
def test_what_is_said_of_a_constraint(constraint, violation):
    assert constraints.violation(constraint, node_with("eu")) == violation


@given(st.sampled_from(KEYS), WORD, WORD, st.booleans(), SPACE)
def test_exactly_one_of_equal_and_unequal_holds_whatever_the_case_and_spacing(key, actual, other, is_same, space):
    wanted = actual.swapcase() if is_same else other
    node = node_with(actual)
    met = [not constraints.violation(f"{key}{space}{operator}{space}{wanted}", node) for operator in ("==", "!=")]
    assert met == [actual.lower() == wanted.lower(), actual.lower() != wanted.lower()]


@given(st.integers(0, 31), st.integers(0, 32))
def test_an_address_is_in_a_network_when_their_first_bits_agree(differing_bit, prefix):
    other = ipaddress.ip_address(int(ipaddress.ip_address("192.0.2.7")) ^ (1 << (31 - differing_bit)))
    assert (not constraints.violation(f"node.ip=={other}/{prefix}", node_with("a"))) == (prefix <= differing_bit)
