"""Gathers the evidence for `health`, and makes its judgement hold: in the list of failures, and in the event log."""

from dataclasses import dataclass, field

from swarmhook.node import withdrawals
from swarmhook.node.withdrawals import Withdrawal
from swarmhook.nvidia import kernel_log, verdicts
from swarmhook.nvidia.kernel_log import DriverLoaded, KernelLog, Message, Position, Xid
from swarmhook.nvidia.readings import Readings
from swarmhook.runtime import events, paths
from swarmhook.runtime.errors import Problem, SwarmhookError
from swarmhook.runtime.shapes import Device, Event

from . import health, record
from .health import CardHealth, Observation
from .record import Record

# A faulty program can log thousands, which would push everything else out of the event log.
MOST_XID_EVENTS = 10


@dataclass(frozen=True)
class News:
    event: Event
    message: str


@dataclass
class Outcome:
    news: list[News] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


class HealthWatch:
    def __init__(self, root: str, log_path: str) -> None:
        self._root = root
        self._log = KernelLog(log_path)
        # The record is not rewritten for lines that say nothing of a GPU, so we can be further on than it is.
        self._stored_position: Position | None = None
        self._position = Position()
        # Cards that the log spoke against while the driver was being asked. It may have read them before that.
        self._accused: set[str] = set()

    def update(self, devices: dict[str, Device], readings: Readings, now: int) -> Outcome:
        with record.lock(self._root):
            try:
                outcome = self._update(devices, readings, now)
            except BaseException:
                self.close()  # so that the same lines are read again
                raise
        for news in outcome.news:
            events.record(self._root, news.event, "", news.message)
        return outcome

    def close(self) -> None:
        self._log.close()
        self._stored_position = None

    def _update(self, devices: dict[str, Device], readings: Readings, now: int) -> Outcome:
        outcome = Outcome()
        boot = kernel_log.boot_id(self._root)
        stored = self._load(outcome)
        rebooted = bool(stored.boot_id and boot) and stored.boot_id != boot
        cards = {uuid: device for uuid, device in devices.items() if device["uuid"] and not device["parent"]}
        # Until the driver has told where the cards are, the lines are left for a later pass.
        reads_log = bool(readings.devices) or any(card["pci"] for card in cards.values())
        messages = self._new_messages(stored, boot, outcome) if reads_log else []
        outcome.news += _xid_news(messages, cards)
        awaits_driver = readings == Readings()

        with withdrawals.editing(self._root, paths.FAILURES) as failures:
            known = _with_adopted(stored.cards, failures)
            judged = {}
            for uuid in dict.fromkeys([*cards, *known]):
                card = cards.get(uuid)
                reading = verdicts.reading_of_card(card, readings) if card else None
                own_messages = [message for message in messages if _concerns(message, card)]
                if stored == Record() and uuid in failures:
                    own_messages = []  # with no record the log is read from its start, and old lines prove no mending
                before = known.get(uuid, CardHealth())
                after = health.judge(before, Observation(now, reading, own_messages, rebooted, uuid in self._accused))
                if not awaits_driver:
                    self._accused.discard(uuid)
                elif after.evidence.keys() - before.evidence.keys():
                    self._accused.add(uuid)
                outcome.news += _change_news(name_of(card) if card else uuid, before, after)
                if after != CardHealth():
                    judged[uuid] = after
            failures.clear()
            failures.update({uuid: Withdrawal(card.reason, card.since) for uuid, card in judged.items() if card.failed})

        # After the failures: if we are killed in between, the next pass reads the same lines and loses nothing.
        if messages or judged != stored.cards or boot != stored.boot_id:
            position = self._position if reads_log else stored.kernel_log
            record.save(self._root, Record(boot, position, judged))
        return outcome

    def _load(self, outcome: Outcome) -> Record:
        try:
            return record.load(self._root)
        except record.Damaged as error:
            outcome.news.append(News("warning", f"{error}, so it was begun afresh; failed GPUs stay out of service"))
            return Record()

    def _new_messages(self, stored: Record, boot: str, outcome: Outcome) -> list[Message]:
        if stored.kernel_log != self._stored_position:
            self._stored_position = self._position = stored.kernel_log
        try:
            messages, self._position = self._log.read(self._position, boot)
        except SwarmhookError as error:
            outcome.problems.append(error.problem)
            return []
        return messages


def name_of(device: Device) -> str:
    name = f"GPU {device['index']}" if device["index"] else device["uuid"]
    return f"{name} ({device['model']})" if device["model"] else name


def _with_adopted(cards: dict[str, CardHealth], failures: dict[str, Withdrawal]) -> dict[str, CardHealth]:
    """A failure whose record was lost stays until a reset, like one from the kernel's log."""
    known = dict(cards)
    for uuid, failure in failures.items():
        card = known.get(uuid, CardHealth())
        if not card.failed:
            known[uuid] = CardHealth({"kernel": failure.reason}, failure.since, card.failures)
    return known


def _concerns(message: Message, card: Device | None) -> bool:
    if isinstance(message, DriverLoaded):
        return True
    if card is None:
        return False
    if card["pci"]:
        return message.address == kernel_log.address_of(card["pci"])
    return message.uuid == card["uuid"]


def _xid_news(messages: list[Message], cards: dict[str, Device]) -> list[News]:
    firsts: dict[tuple[str, int], Xid] = {}
    for message in messages:
        if isinstance(message, Xid):
            firsts.setdefault((message.address, message.number), message)
    news = []
    for xid in list(firsts.values())[-MOST_XID_EVENTS:]:
        names = [name_of(card) for card in cards.values() if _concerns(xid, card)]
        name = names[0] if names else f"the GPU at {xid.address}"
        news.append(News("xid", f"{name} logged Xid {xid.number}: {xid.text}"))
    return news


def _change_news(name: str, before: CardHealth, after: CardHealth) -> list[News]:
    if after.failed and not before.failed:
        return [News("failed", f"{name} has failed: {after.reason}")]
    if before.failed and not after.failed:
        return [News("recovered", f"{name} has recovered. It had failed because {before.reason}")]
    return []
