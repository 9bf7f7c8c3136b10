"""Gathers the evidence on each card's health, and makes the judgement hold: in the record, and in the event log."""

import time

from swarmhook.base import events
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Event
from swarmhook.base.words import brief
from swarmhook.formats import times
from swarmhook.node import withdrawals
from swarmhook.node.cards import Card
from swarmhook.node.withdrawals import HealthRecord
from swarmhook.nvidia import health, kernel_log
from swarmhook.nvidia.gpus import Inventory
from swarmhook.nvidia.health import CardHealth, Observation
from swarmhook.nvidia.kernel_log import DriverFailed, DriverLoaded, KernelLog, Message, Position, Xid

from .threads import Log

# A faulty program can log thousands, which would push everything else out of the event log.
MOST_XID_EVENTS = 10

News = list[tuple[Event, str]]


class HealthWatch:
    def __init__(self, root: str, log_path: str, log: Log) -> None:
        self._root = root
        self._log = log
        self._kernel_log = KernelLog(log_path)
        # The record is not rewritten for lines that say nothing of a GPU, so we can be further on than it is.
        self._stored_position: Position | None = None
        self._position = Position()
        # Cards that the log spoke against while the driver was being asked. It may have read them before that.
        self._accused: set[str] = set()

    def update(self, cards: dict[str, Card], said: Inventory | None) -> None:
        """`said` is the driver's answer, or None while it is awaited. An old one could undo what the log has said."""
        whole_cards = {uuid: card for uuid, card in cards.items() if card.uuid and not card.parent}
        with withdrawals.HEALTH.lock(self._root):
            try:
                news = self._update(whole_cards, said)
            except BaseException:
                # So that the same lines are read again.
                self._kernel_log.close()
                self._stored_position = None
                raise
        withdrawals.HEALTH.move_to_disk(self._root)
        withdrawals.CORDONS.move_to_disk(self._root)
        for event, message in news:
            events.record(self._root, event, "", message)
            self._log.say(message)

    def _update(self, cards: dict[str, Card], said: Inventory | None) -> News:
        boot = times.boot_id(self._root)
        stored = withdrawals.load_health(self._root)
        rebooted = bool(stored.boot_id and boot) and stored.boot_id != boot
        # Until the driver has told where the cards are, the lines are left for a later pass.
        reads_log = bool(said and (said.gpus or said.unreadable)) or any(card.pci for card in cards.values())
        messages = self._new_messages(stored, boot) if reads_log else []
        news = _xid_news(messages, cards)
        if stored.damage:
            news.append(("warning", f"{stored.damage}, so it was begun afresh; failed GPUs stay out of service"))

        judged = {}
        for uuid in dict.fromkeys([*cards, *stored.cards]):
            card, before = cards.get(uuid), stored.cards.get(uuid, CardHealth())
            reading = said.card_of(uuid, card.index) if said and card else None
            own_messages = [message for message in messages if _concerns(message, card)]
            if before.failed and not stored.boot_id:
                own_messages = []  # with no record the log is read from its start, and old lines prove no mending
            seen = Observation(int(time.time()), reading, own_messages, rebooted, uuid in self._accused)
            after = health.judge(before, seen)
            if said:
                self._accused.discard(uuid)
            elif after.evidence.keys() - before.evidence.keys():
                self._accused.add(uuid)
            news += _change_news(card.name if card else uuid, before, after)
            if after != CardHealth():
                judged[uuid] = after

        if messages or judged != stored.cards or boot != stored.boot_id:
            position = self._position if reads_log else stored.kernel_log
            withdrawals.save_health(self._root, HealthRecord(boot, position, judged))
        return news

    def _new_messages(self, stored: HealthRecord, boot: str) -> list[Message]:
        if stored.kernel_log != self._stored_position:
            self._stored_position = self._position = stored.kernel_log
        try:
            messages, self._position = self._kernel_log.read(self._position, boot)
        except SwarmhookError as error:
            self._log.note("kernel log", [error.problem])
            return []
        problems = []
        if line := self._kernel_log.not_understood:
            message = (
                f"the kernel's log has an Xid in a form that cannot be read, so no card was judged by it: {brief(line)}"
            )
            problems.append(
                Problem(message, "leave out --kernel-log, or give it a plain file that syslog or dmesg writes")
            )
        self._log.note("kernel log", problems)
        return messages


def _concerns(message: Message, card: Card | None) -> bool:
    if isinstance(message, DriverLoaded):
        return True
    if card is None or isinstance(message, DriverFailed):
        return False
    if card.pci:
        return message.address == kernel_log.address_of(card.pci)
    return message.uuid == card.uuid


def _xid_news(messages: list[Message], cards: dict[str, Card]) -> News:
    firsts: dict[tuple[str, int], Xid] = {}
    for message in messages:
        if isinstance(message, Xid):
            firsts.setdefault((message.address, message.number), message)
    failures = [message.text.rstrip(".") for message in messages if isinstance(message, DriverFailed)]
    news: News = [("xid", f"the driver has failed, so drain this node and reboot it: {text}") for text in failures[:1]]
    for xid in list(firsts.values())[-MOST_XID_EVENTS:]:
        names = [card.name for card in cards.values() if _concerns(xid, card)]
        name = names[0] if names else f"the GPU at {xid.address}"
        what = "could not be started" if xid.number == kernel_log.NOT_NUMBERED else f"logged Xid {xid.number}"
        news.append(("xid", f"{name} {what}: {xid.text}"))
    return news


def _change_news(name: str, before: CardHealth, after: CardHealth) -> News:
    if after.failed and not before.failed:
        return [("failed", f"{name} has failed: {after.reason}")]
    if before.failed and not after.failed:
        return [("recovered", f"{name} has recovered. It had failed because {before.reason}")]
    return []
