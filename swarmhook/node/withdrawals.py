"""GPUs that are out of service: cordons, which people make, and failures, which the monitor finds.

Neither is a setting, so `configure` and its backups never touch them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from swarmhook.base import files, paths
from swarmhook.formats import store
from swarmhook.formats.store import Stored
from swarmhook.nvidia.health import CardHealth
from swarmhook.nvidia.kernel_log import Position

from . import reports


@dataclass(frozen=True)
class Withdrawal:
    reason: str
    since: int


@dataclass(frozen=True)
class _Withdrawals:
    gpus: dict[str, Withdrawal]  # by UUID


@dataclass(frozen=True)
class HealthRecord:
    """The monitor's memory, so that a restart forgets nothing."""

    boot_id: str = ""
    kernel_log: Position = field(default_factory=Position)
    cards: dict[str, CardHealth] = field(default_factory=dict)  # by UUID; only those with something to remember
    damage: str = field(default="", metadata=store.NOT_STORED)  # why it had to be begun afresh


CORDONS = Stored(
    _Withdrawals,
    paths.CORDONS,
    fix="correct it, or delete it to put its GPUs back in service",
    opens_later_versions=True,
    indent=2,
    outlasts_a_full_disk=True,
)
HEALTH = Stored(HealthRecord, paths.HEALTH, indent=2, outlasts_a_full_disk=True)
# Release 0.2 kept this beside the health record. Its entries move there at the next write.
_FAILURES = Stored(_Withdrawals, paths.STATE + "/failures.json")


def sources(root: str) -> list[str]:
    return [path for stored in (CORDONS, HEALTH, _FAILURES) for path in stored.sources(root)]


def cordons(root: str) -> dict[str, Withdrawal]:
    record = CORDONS.load(root)
    return record.gpus if record else {}


@contextmanager
def editing_cordons(root: str) -> Iterator[dict[str, Withdrawal]]:
    """They are written back if the caller changed them."""
    with CORDONS.lock(root):
        before = cordons(root)
        entries = dict(before)
        yield entries
        if entries != before:
            CORDONS.save(root, _Withdrawals(entries))


def failures(root: str) -> dict[str, Withdrawal]:
    try:
        cards = load_health(root).cards
    except store.TooNew:
        return _reported_failures(root)
    return {uuid: Withdrawal(card.reason, card.since) for uuid, card in cards.items() if card.failed}


def load_health(root: str) -> HealthRecord:
    """A damaged record puts no card back, since the last report names the failed ones too."""
    earlier = _FAILURES.load_if_sound(root)
    known = earlier.gpus if earlier else {}
    try:
        record = HEALTH.load(root) or HealthRecord()
    except store.Damaged as error:
        record = HealthRecord(damage=str(error))
        known.update(_reported_failures(root))
    cards = dict(record.cards)
    for uuid, failure in known.items():
        card = cards.get(uuid, CardHealth())
        if not card.failed:  # with its evidence lost, it stays until a reset, like one from the kernel's log
            cards[uuid] = CardHealth({"kernel": failure.reason}, failure.since, card.failures)
    return replace(record, cards=cards)


def save_health(root: str, record: HealthRecord) -> None:
    """Needs the record's lock."""
    HEALTH.save(root, record)
    if not HEALTH.is_only_in_memory(root):
        files.remove(root + _FAILURES.path)


def _reported_failures(root: str) -> dict[str, Withdrawal]:
    report = reports.last_written(root)
    failed = [card for card in report.cards if card.state == "failed" and not card.parent] if report else []
    return {card.uuid: Withdrawal(card.reason, card.since) for card in failed if card.since}
