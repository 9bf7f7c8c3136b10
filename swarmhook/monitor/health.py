"""When a card fails and when it returns. Pure: the caller brings what was seen, and stores what comes out.

A card is out of service while there is evidence against it. Each piece of evidence is removed only by something that
answers it, never by silence: a driver that hangs, or lacks a call, leaves every card as it was.
"""

from dataclasses import dataclass, field

from swarmhook.nvidia.kernel_log import DriverLoaded, Message, Xid
from swarmhook.nvidia.readings import Reading
from swarmhook.nvidia.verdicts import HARMLESS_ACTIONS, RESET_ACTIONS, Evidence, Source, drivers_evidence, verdict

# A card that fails this often within this time stays out until a person puts it back.
REPEATS = 3
REPEAT_DAYS = 3

# The Xids that NVIDIA's catalogue answers with a reset or a reboot. It says the same of 109, but applications cause
# that one too, so it is left to the driver's own verdict.
RESET_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158})
_LINK_XIDS = range(144, 151)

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
    reading: Reading | None = None
    messages: list[Message] = field(default_factory=list)  # in the order of the kernel's log
    rebooted: bool = False
    reading_may_be_older: bool = False  # than some of the evidence, which it then cannot answer


def judge(before: CardHealth, seen: Observation) -> CardHealth:
    evidence = dict(before.evidence)
    if seen.rebooted:
        evidence = _after_reset(evidence)

    answered = set() if seen.reading_may_be_older else _answered_by(seen.reading) & evidence.keys()
    evidence = {source: text for source, text in evidence.items() if source not in answered}
    was_reset = bool(answered & {"fault", "verdict"})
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


def _answered_by(reading: Reading | None) -> set[Source]:
    """The sources of evidence on which this reading says that all is well."""
    sources: set[Source] = set()
    if reading is None or reading.error or reading.fault:
        return sources
    if reading.recovery_action not in RESET_ACTIONS:
        sources.add("fault")
    if reading.recovery_action in HARMLESS_ACTIONS:
        sources.add("verdict")
    if reading.remap_failed is False:
        sources.add("remap")
    return sources


def _after_reset(evidence: Evidence) -> Evidence:
    """No reset mends failed remapping."""
    return {source: text for source, text in evidence.items() if source == "remap"}


def _after_message(evidence: Evidence, message: Message) -> Evidence:
    if isinstance(message, DriverLoaded) or message.recovery_action == 0:
        return _after_reset(evidence)
    if message.recovery_action in RESET_ACTIONS:
        return {**evidence, "verdict": verdict(message.recovery_action)}
    if _needs_reset(message):
        # The first is kept: it is the cause, and later ones are its echoes.
        return {"kernel": f"the kernel logged Xid {message.number} ({message.text})", **evidence}
    return evidence


def _with_history(before: CardHealth, evidence: Evidence, now: int) -> CardHealth:
    if before.failed:
        still_out = bool(evidence or before.kept_out)
        return CardHealth(evidence, before.since if still_out else 0, before.failures, before.kept_out)

    failures = [time for time in before.failures if now - time < REPEAT_DAYS * 86400]
    if not evidence:
        return CardHealth(failures=failures)
    failures.append(now)
    kept_out = ""
    if len(failures) >= REPEATS:
        kept_out = (
            f"it failed {len(failures)} times in {REPEAT_DAYS} days, so it stays out until 'swarmhook uncordon'. "
            f"The last time, {_summary(evidence)}"
        )
    return CardHealth(evidence, now, failures, kept_out)


def _summary(evidence: Evidence) -> str:
    texts = dict.fromkeys(evidence[source] for source in _SOURCES if source in evidence)
    return ", and ".join(texts)
