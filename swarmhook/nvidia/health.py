"""When a card fails and when it returns. Pure: the caller brings what was seen, and stores what comes out.

A card is out of service while there is evidence against it. Each piece of evidence is removed only by something that
answers it, never by silence: a driver that hangs, or lacks a call, leaves every card as it was.
"""

from dataclasses import dataclass, field
from typing import Literal

from .gpus import Gpu
from .kernel_log import DriverLoaded, Message, Xid

# A card that fails this often within this time stays out until a person puts it back.
REPEATS = 3
REPEAT_DAYS = 3

# The Xids that NVIDIA's catalogue answers with a reset or a reboot. It says the same of 109, but applications cause
# that one too, so it is left to the driver's own verdict.
RESET_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158})
_LINK_XIDS = range(144, 151)

RESET_ACTIONS = {
    1: "a reset",
    2: "a reboot",
    4: "a reset once its work has ended",
    6: "a reset of its bus",
    7: "a reboot",
}
# One card's fault can bring this verdict on every card, so it says nothing against the card that has it.
NEEDS_REBOOT = "the driver says that it needs a reboot"
# Nothing to do, stop peer-to-peer traffic, recover the IMEX domain. Of any other value we know nothing.
HARMLESS_ACTIONS = (0, 3, 5)
_FAULTS = {"lost": "the driver says that it is lost", "needs_reset": "the driver says that it needs a reset"}

HINDRANCES = {
    "prohibited": "its compute mode is Prohibited",
    "no_fabric": "its NVLink fabric has not started",
}
_WORN_SRAM = "its SRAM has had more errors than NVIDIA's threshold for a replacement"

# "remap" is damage to its memory. A hindrance is noted as a "fault", since a sound answer ends it too.
# "fault" is an error from a call, "verdict" the driver's recovery action, and "kernel" an Xid in the kernel's log.
Source = Literal["remap", "fault", "verdict", "kernel"]
Evidence = dict[Source, str]
# In the order in which they are shown.
_SOURCES: tuple[Source, ...] = ("remap", "fault", "verdict", "kernel")


@dataclass(frozen=True)
class CardHealth:
    evidence: Evidence = field(default_factory=dict)
    since: int = 0  # when it left service, or 0 while it is in service
    failures: list[int] = field(default_factory=list)  # when it has failed lately
    kept_out: str = ""  # why, for a card that keeps failing

    @property
    def failed(self) -> bool:
        return bool(self.evidence or self.kept_out)

    @property
    def reason(self) -> str:
        return self.kept_out or _summary(self.evidence)


@dataclass(frozen=True)
class Observation:
    """What one pass saw of one card."""

    now: int
    reading: Gpu | None = None
    messages: list[Message] = field(default_factory=list)  # in the order of the kernel's log
    rebooted: bool = False
    reading_may_be_older: bool = False  # than some of the evidence, which it then cannot answer


def drivers_evidence(reading: Gpu | None) -> Evidence:
    evidence: Evidence = {}
    if reading is None:
        return evidence
    if reading.remap_failed:
        evidence["remap"] = "row remapping has failed, so its memory cannot be repaired"
    elif reading.has_worn_sram:
        evidence["remap"] = _WORN_SRAM
    if reading.fault:
        evidence["fault"] = _FAULTS[reading.fault]
    elif reading.hindrance:
        evidence["fault"] = HINDRANCES[reading.hindrance]
    if reading.recovery_action in RESET_ACTIONS:
        evidence["verdict"] = verdict(reading.recovery_action)
    return evidence


def why_unknown(reading: Gpu | None) -> str:
    """Why the driver's word on this card cannot be had, or nothing if it can."""
    if reading is None:
        return "the driver does not list it"
    if drivers_evidence(reading):
        return ""
    if reading.unreadable:
        return f"the driver cannot open it ({reading.unreadable})"
    # Drivers before 565 give no verdict, but their other answers and the kernel's log still tell of a failure.
    if reading.recovery_action is not None and reading.recovery_action not in HARMLESS_ACTIONS:
        return f"the driver asks for recovery action {reading.recovery_action}, which this release does not know"
    return ""


def verdict(action: int) -> str:
    return f"the driver says that it needs {RESET_ACTIONS[action]}"


def judge(before: CardHealth, seen: Observation) -> CardHealth:
    evidence = dict(before.evidence)
    if seen.rebooted:
        evidence = _after_reset(evidence)

    answered = set() if seen.reading_may_be_older else _answered_by(seen.reading) & evidence.keys()
    evidence = {source: text for source, text in evidence.items() if source not in answered}
    was_reset = any(before.evidence[source] not in HINDRANCES.values() for source in answered & {"fault", "verdict"})
    if was_reset:
        evidence.pop("kernel", None)

    # The driver's present verdict is newer than the Xids that led up to the reset.
    if not (was_reset and seen.reading and seen.reading.recovery_action == 0):
        for message in seen.messages:
            evidence = _after_message(evidence, message)

    evidence.update(drivers_evidence(seen.reading))
    return _with_history(before, evidence, seen.now)


def _needs_reset(xid: Xid) -> bool:
    return xid.number in RESET_XIDS or (xid.number in _LINK_XIDS and xid.link_fatal)


def _answered_by(reading: Gpu | None) -> set[Source]:
    """The sources of evidence on which this reading says that all is well."""
    sources: set[Source] = set()
    if reading is None or reading.unreadable or reading.fault:
        return sources
    if reading.recovery_action not in RESET_ACTIONS:
        sources.add("fault")
    if reading.recovery_action in HARMLESS_ACTIONS:
        sources.add("verdict")
    if False in (reading.remap_failed, reading.has_worn_sram):
        sources.add("remap")
    return sources


def _after_reset(evidence: Evidence) -> Evidence:
    """No reset mends failed remapping."""
    return {source: text for source, text in evidence.items() if source == "remap"}


def _after_message(evidence: Evidence, message: Message) -> Evidence:
    if isinstance(message, DriverLoaded):
        return _after_reset(evidence)
    if not isinstance(message, Xid):
        return evidence
    # The end of a harmless action, such as draining peer-to-peer traffic, is no reset.
    if message.recovery_action == 0 and message.previous_action not in HARMLESS_ACTIONS:
        return _after_reset(evidence)
    if message.recovery_action in RESET_ACTIONS:
        return {**evidence, "verdict": verdict(message.recovery_action)}
    if _needs_reset(message):
        # The first is kept: it is the cause, and later ones are its echoes.
        return {"kernel": f"the kernel logged Xid {message.number} ({message.text})", **evidence}
    return evidence


def _is_its_own_fault(evidence: Evidence) -> bool:
    return any(text not in (NEEDS_REBOOT, *HINDRANCES.values()) for text in evidence.values())


def _with_history(before: CardHealth, evidence: Evidence, now: int) -> CardHealth:
    failures, kept_out = before.failures, before.kept_out
    if not before.failed:
        failures = [time for time in failures if now - time < REPEAT_DAYS * 86400]
    if _is_its_own_fault(evidence) and not _is_its_own_fault(before.evidence) and not kept_out:
        failures = [*failures, now]
        if len(failures) >= REPEATS:
            kept_out = (
                f"it failed {len(failures)} times in {REPEAT_DAYS} days, so it stays out until 'swarmhook uncordon'. "
                f"The last time, {_summary(evidence)}"
            )
    since = (before.since or now) if evidence or kept_out else 0
    return CardHealth(evidence, since, failures, kept_out)


def _summary(evidence: Evidence) -> str:
    texts = dict.fromkeys(evidence[source] for source in _SOURCES if source in evidence)
    return ", and ".join(texts)
