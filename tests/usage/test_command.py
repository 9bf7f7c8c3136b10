import csv
import io
import json
import os
import shutil

import pytest

from swarmhook.base import paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.formats import times
from swarmhook.formats.times import DAY, HOUR
from swarmhook.node import reports
from swarmhook.swarm import courier, state
from swarmhook.usage import exchange, ledger
from swarmhook.usage.totals import Sum, Totals

from ..support import api
from .support import MARCH, NOON, span

HERE = os.uname().nodename


@pytest.fixture
def used(bed):
    spans = [
        span(NOON - 3 * HOUR, service="ml_train", stack="ml", cards=4, percent=90, team="vision"),
        span(NOON - 2 * HOUR, service="web", cards=0.5, percent=10),
        span(NOON - 40 * DAY, service="web", cards=0.5),
        span(NOON - HOUR, 2, service="quick"),
    ]
    ledger.write(bed.root, spans)
    return bed


def test_the_table(used):
    lines = used.cli("--since", "60d").stdout.split("\n\n")
    assert " ".join(lines[0].split()) == f"GPU hours on {HERE}, from 2026-01-14 13:00 to 2026-03-15 13:00"
    assert lines[1].splitlines() == [
        "SERVICE   GPU HOURS  MEAN UTILISATION",
        "ml_train     4.00     90%",
        "web          1.00     10% (known for 50% of the time)",
        "quick        0.0006  unknown",
        "TOTAL        5.00     81% (known for 90% of the time)",
    ]
    assert lines[2].startswith("Note: The monitor began counting at 2026-03-15 13:00.")


def test_json(used):
    document = json.loads(used.cli("--by", " LABEL:team", "--since", "2026-03", "--until", "1h", "--json").stdout)
    assert [(gap["node"], gap["cause"]) for gap in document.pop("gaps")] == [(HERE, "new")]
    assert document == {
        "since": "2026-02-28T23:00:00Z",
        "until": "2026-03-15T11:00:00Z",
        "by": "label:team",
        "groupings": ["label:team"],
        "rows": [
            {"name": "vision", "names": ["vision"], "gpu_hours": 4, "mean_utilisation": 90, "measured_gpu_hours": 4},
            {"name": None, "names": [None], "gpu_hours": 0.5, "mean_utilisation": 10, "measured_gpu_hours": 0.5},
        ],
        "total": {"gpu_hours": 4.5, "mean_utilisation": 81.1, "measured_gpu_hours": 4.5},
        "nodes": [HERE],
        "missing": [],
    }


def test_a_table_by_two_things(used):
    ledger.write(used.root, [span(NOON - 5 * HOUR, kind="gpu_l4", cards=2, team="vision")])

    assert used.cli("--by", "label:team", "--by", "kind", "--csv").stdout.splitlines()[:3] == [
        "label:team,kind,gpu_hours,mean_utilisation,measured_gpu_hours",
        "vision,gpu_t4,4,90,4",
        "vision,gpu_l4,2,,0",
    ]
    assert "TEAM    KIND    GPU HOURS" in used.cli("--by", "label:team", "--by", "kind").stdout


def test_csv_has_only_rows_on_stdout(used):
    result = used.cli("--csv")
    assert result.stdout.splitlines() == [
        "service,gpu_hours,mean_utilisation,measured_gpu_hours",
        "ml_train,4,90,4",
        "web,0.5,10,0.5",
        "quick,0.000556,,0",
    ]
    assert result.stderr.startswith("note: The monitor began")


@pytest.mark.parametrize(
    ("label", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" -2", "' -2"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("a;+b", "a;'+b"),
        ("\t=1", "\\t=1"),
        ('a,"b"\n\x1b[2J', 'a,"b"\\n\\x1b[2J'),
        ("l'équipe; 2", "l'équipe; 2"),
    ],
)
def test_labels_stay_text(bed, label, cell):
    ledger.write(bed.root, [span(NOON - HOUR, team=label)])
    _, row = csv.reader(io.StringIO(bed.cli("--by", "label:team", "--csv").stdout))
    assert row[0] == cell
    assert all(line.isprintable() for line in bed.cli("--by", "label:team").stdout.split("\n"))
    assert json.loads(bed.cli("--by", "label:team", "--json").stdout)["rows"][0]["name"] == label


def test_a_label_that_no_container_had_gets_a_hint(used):
    assert "--container-label" in used.cli("--by", "label:project").stdout
    assert "--container-label" not in used.cli("--by", "label:team").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--since 30", "'30' is neither a duration nor a date"),
        ("--until 2026-02-30", "'2026-02-30' is neither"),
        ("--since 1d --until 2d", "--since (2026-03-14 13:00) must be earlier than --until (2026-03-13 13:00)"),
        ("--since 2027-01", "must be earlier than the present"),
        ("--by team", "use service, stack, kind, node, owner or label:KEY"),
        ("--by label:", "cannot be grouped by 'label:'"),
        ("--csv --json", "cannot be used together"),
    ],
)
def test_bad_input(bed, arguments, message):
    result = bed.cli(*arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_widest_period(used):
    assert "TOTAL        5.00" in used.cli("--since", "999999999w", "--until", "9999-12-31").stdout


def test_a_node_that_never_ran_the_monitor(bed):
    shutil.rmtree(bed.root + paths.USAGE)
    result = bed.cli()
    assert result.exit_code == 1
    assert "swarmhook configure --monitor" in result.stderr


def test_durations_and_dates(bed):
    durations = {"2h": 7200, "30D": 30 * DAY, " 1h 30m ": 5400, "1.5w": 10.5 * DAY, "45s": 45}
    assert {text: times.parse_duration(text) for text in durations} == durations
    for text in ("", "2", "h", "-2h", "2 months", "1e3s"):
        with pytest.raises(SwarmhookError, match="is not a duration"):
            times.parse_duration(text)
    with pytest.raises(SwarmhookError, match="months or minutes"):
        times.parse_moment("3M", NOON)
    moments = {"2026-03": MARCH - HOUR, "2026-03-15 13:00": NOON, "2026-03-15t12:00:00.250000000z": NOON + 0.25}
    assert {text: times.parse_moment(text, NOON) for text in moments} == moments


# Every node


def delivery(name, data=None, problem=None, has_gpus=True, availability="active"):
    (node,) = state.build([api.node(name, {"gpu": 1} if has_gpus else {}, availability=availability)], [], []).nodes
    return courier.Delivery(node, data, problem)


def answer_of(bed, question, name="usage-1.json"):
    exchange.answer(bed.root, [courier.Request(name, question)])
    with open(f"{bed.root}{reports.FOLDER}/{name}", "rb") as file:
        return file.read()


@pytest.fixture
def cluster(used, monkeypatch):
    """Two nodes answer from the same ledger."""

    def fetch(_api, name, question):
        data = answer_of(used, question, name)
        silent = Problem("it is down", "start it")
        answers = [delivery("a", data), delivery("b", data), delivery("c", b"{"), delivery("d", problem=silent)]
        return [*answers, delivery("cpu", problem=silent, has_gpus=False)]

    monkeypatch.setattr(courier, "fetch", fetch)
    with api.serve(used.folder / "docker.sock"):
        yield used


def test_all_adds_up_the_nodes_and_names_those_that_are_missing(cluster):
    result = cluster.cli("--all", "--by", "stack")
    assert result.exit_code == 1
    assert "ml         8.00     90%" in result.stdout
    assert "Note: a and b: The monitor began" in result.stdout
    assert result.stderr.splitlines() == [
        "error: c is missing from the totals: its answer cannot be read; run 'sudo swarmhook usage' on that node",
        "error: d is missing from the totals: it is down; start it",
    ]
    document = json.loads(cluster.cli("--all", "--by", "node", "--until", "2h", "--json").stdout)
    assert [(row["name"], row["gpu_hours"]) for row in document["rows"]] == [("a", 4), ("b", 4)]
    assert [entry["node"] for entry in document["missing"]] == ["c", "d"]


def test_all_by_two_things(cluster):
    rows = json.loads(cluster.cli("--all", "--by", "stack", "--by", "node", "--json").stdout)["rows"]
    assert [(row["names"], row["gpu_hours"]) for row in rows[:2]] == [(["ml", "a"], 4), (["ml", "b"], 4)]


def test_a_drained_node_is_named_and_is_no_error(used, monkeypatch):
    drained = delivery("b", problem=Problem("it is drained"), availability="drain")
    monkeypatch.setattr(
        courier, "fetch", lambda _api, name, text: [delivery("a", answer_of(used, text, name)), drained]
    )

    with api.serve(used.folder / "docker.sock"):
        result = used.cli("--all")

    assert result.exit_code == 0
    assert "The hours of b are not in these totals: it is drained." in result.stdout


@pytest.mark.parametrize("question", ["", "[]", '{"format": 2}', '{"format":1,"since":0,"until":NaN,"by":"kind"}'])
def test_a_query_that_is_not_understood_gets_an_answer_that_says_so(bed, question):
    with pytest.raises(SwarmhookError, match="does not understand the query"):
        exchange.parse_answer(answer_of(bed, question))


def test_answers_go_when_their_couriers_have(bed):
    reports.write(bed.root, reports.Report())
    answer_of(bed, "")
    exchange.answer(bed.root, [])
    assert os.listdir(bed.root + reports.FOLDER) == [reports.FILE_NAME]


@pytest.mark.parametrize("sums", ['[["a", -1, 0, 0]]', '[["a", NaN, 0, 0]]', "[[1, 1, 0, 0]]", '[["a"]]', "7"])
def test_a_broken_answer_is_refused(sums):
    with pytest.raises(SwarmhookError, match="cannot be read"):
        exchange.parse_answer(f'{{"format": 1, "sums": {sums}, "caveats": []}}'.encode())


def test_an_absurd_name_from_another_node_is_cut():
    ((name,),) = exchange.parse_answer(exchange.encode_answer(Totals({("x" * 10**6,): Sum(1)}))).sums
    assert len(name) == 500


def test_too_many_names_keep_the_largest_and_the_total():
    data = exchange.encode_answer(Totals({(f"{number:0250}",): Sum(number) for number in range(1, 20_001)}))
    sums = exchange.parse_answer(data).sums
    assert len(data) <= reports.ATTACHMENT_LIMIT
    assert sum(amount.reserved for amount in sums.values()) == 20_000 * 20_001 / 2
    assert {(f"{20_000:0250}",), (exchange.OTHERS,)} <= sums.keys()
