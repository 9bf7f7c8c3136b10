"""Whether a job ended by itself, or by its card's fault. The leader waits for this before it calls a job failed."""

from collections import deque
from collections.abc import Iterable, Mapping

from swarmhook.base import events, ids
from swarmhook.base.shapes import Lease
from swarmhook.engine import containers
from swarmhook.node.cards import Card
from swarmhook.node.reports import Ending
from swarmhook.runtime.docker_records import JOB_LABEL
from swarmhook.runtime.leases import is_alive, key_of

_MOST_KEPT = 64
_EVENTS_SEARCHED = 200


class Endings:
    def __init__(self, root: str) -> None:
        self.unjudged: deque[tuple[str, Lease]] = deque()  # each with its task
        self._root = root
        self._seen: set[str] = set()
        self._judged: deque[Ending] = deque(maxlen=_MOST_KEPT)

    @property
    def latest(self) -> list[Ending]:
        return list(self._judged.copy())

    def notice(self, leases: Iterable[Lease]) -> None:
        ended = {key_of(lease): lease for lease in leases if not is_alive(lease)}
        for key in ended.keys() - self._seen:
            container = containers.on_disk(containers.data_root(self._root), ended[key]["container"])
            if container and JOB_LABEL in container.labels:
                self.unjudged.append((container.task, ended[key]))
        self._seen = set(ended)

    def judge(self, number: int, cards: Mapping[str, Card]) -> None:
        """The first `number` had ended before the driver was asked about these cards."""
        evicted = {
            each["container"] for each in events.recent(self._root, _EVENTS_SEARCHED) if each["event"] == "evicted"
        }
        for _ in range(number):
            task, lease = self.unjudged.popleft()
            held = [cards[gpu] for gpu in ids.gpus_of(lease["units"]) if gpu in cards]
            faults = [f"{card.name} failed: {card.reason}" for card in held if card.state == "failed"]
            self._judged.append(Ending(task, faults[0] if faults else "", lease["container"] in evicted))
