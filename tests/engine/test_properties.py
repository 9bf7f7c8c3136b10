import json

from hypothesis import given
from hypothesis import strategies as st

from swarmhook.engine import dockerd
from swarmhook.engine.daemon_json import DEFAULT_RUNTIME, LABELS, RESOURCES, RESOURCES_MISSPELT, RUNTIMES, DaemonJson

from ..support.strategies import JSON, TEXT, damaged

# The keys that swarmhook reads are refused unless their values have the right form.
OTHER_KEYS = TEXT.filter(lambda key: key not in (RESOURCES, RESOURCES_MISSPELT, LABELS, RUNTIMES, DEFAULT_RUNTIME))


@given(
    st.dictionaries(OTHER_KEYS, JSON, max_size=4), st.sampled_from([None, 0, 3]), st.lists(TEXT, max_size=2), st.data()
)
def test_editing_daemon_json_changes_that_key_alone(document, indent, value, data):
    key = data.draw(st.sampled_from(["labels", *(key for key in document if key.isalnum() and document[key])]))
    expected = {name: item for name, item in {**document, key: value}.items() if name != key or value}
    assert DaemonJson(json.dumps(document, indent=indent), "f").edited({key: value}).data == expected


@given(
    text=damaged(
        ["[Service]\nEnvironment='A=--label x'\nEnvironmentFile=-/e\nExecStart=dockerd \\\n $A -Hfd:// ${A}\n"]
    )
)
def test_any_unit_file_gives_flags(tmp_path_factory, text):
    root = tmp_path_factory.getbasetemp() / "unit"
    (root / "etc/systemd/system").mkdir(parents=True, exist_ok=True)
    (root / "etc/systemd/system/docker.service").write_text(text, encoding="utf-8")
    assert all(flag.name.startswith("-") for flag in dockerd.load(str(root)).flags)
