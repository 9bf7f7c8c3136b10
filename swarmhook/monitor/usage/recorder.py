"""The monitor's part in counting GPU hours.

One thread only looks at the leases, so that neither a slow Docker nor a slow disk lets a short job slip by. Another
does everything that can wait.
"""

import queue
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from swarmhook.nvidia.readings import Readings
from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import Lease
from swarmhook.swarm.courier import Request

from ..steps import Steps
from . import book_file, exchange, idle
from .book import SMALLEST_JUMP
from .clock import Clock, Instant
from .fractions import Devices
from .idle import Utilisations
from .keeper import Keeper
from .lease_watch import LeaseWatch, Look

LOOK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 5
_TURN_SECONDS = 1
_CLOSING_SECONDS = 5


@dataclass(frozen=True)
class _Sample:
    now: Instant
    utilisations: Utilisations


@dataclass(frozen=True)
class _Scene:
    """What the monitor last saw."""

    devices: Devices
    leases: list[Lease]
    requests: list[Request]
    sample: _Sample


class Recorder:
    def __init__(self, root: str, steps: Steps) -> None:
        self._root = root
        self._steps = steps
        self._clock = Clock(root)
        self._scene: _Scene | None = None
        self._readings: Readings | None = None
        self._scene_taken: _Scene | None = None
        self._looks: queue.SimpleQueue[Look | None] = queue.SimpleQueue()  # None after the last
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = threading.Thread(target=self._keep_trying, daemon=True)
        self._thread.start()

    def observe(
        self, devices: Devices, leases: list[Lease], containers: Mapping[str, dict[str, Any]], readings: Readings
    ) -> None:
        """Never raises or waits. The same readings again are not a new sample."""
        if self._scene and readings is self._readings:
            sample = self._scene.sample
        else:
            sample = _Sample(self._clock.now(), {each.uuid: each.utilisation for each in readings.devices})
            if readings.devices:
                note = partial(idle.note_sample, self._root, leases, sample.utilisations, sample.now)
                self._steps.attempt("idle time", note)
        self._readings = readings
        self._scene = _Scene(devices, leases, exchange.requests_in(containers.values()), sample)

    def close(self) -> None:
        """If it was never started, it makes its one pass now."""
        was_closed = self._closing.is_set()
        self._closing.set()
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)
        elif self._scene and not was_closed:
            self._steps.attempt("GPU hours", self._keep)

    def _keep_trying(self) -> None:
        while not self._closing.is_set():
            self._steps.attempt("GPU hours", self._keep)
            self._closing.wait(_TURN_SECONDS)

    def _keep(self) -> None:
        """Until it is closed. Returns at once while another process keeps the books."""
        with ExitStack() as stack:
            try:
                stack.enter_context(book_file.lock(self._root, LOOK_SECONDS))
            except SwarmhookError as error:
                if isinstance(error.__cause__, OSError):
                    raise
                return
            now = self._clock.now()
            keeper = Keeper(self._root, now)
            self._steps.note("GPU hours", [])
            watch = LeaseWatch(self._root, keeper.live_leases(now))
            threading.Thread(target=self._watch, args=[watch], daemon=True).start()
            is_last = False
            while not is_last:
                looks = self._next_looks()
                is_last = None in looks
                turn = partial(self._turn, keeper, [look for look in looks if look], is_last)
                self._steps.attempt("GPU hours' ledger", turn)

    def _watch(self, watch: LeaseWatch) -> None:
        """Passes on each look that has news, with the one before it, which tells how long the old state lasted."""
        sent: Look | None = None
        unsent: Look | None = None
        is_last = False
        while not is_last:
            is_last = self._closing.is_set()
            recovered = self._scene.leases if self._scene else []
            look = self._steps.attempt("GPU hours' leases", partial(watch.look, self._clock.now(), recovered))
            if look and (sent is None or is_last or _has_news(sent, look)):
                if unsent:
                    self._looks.put(unsent)
                self._looks.put(look)
                sent, unsent = look, None
            else:
                unsent = look
            self._closing.wait(LOOK_SECONDS)
        self._looks.put(None)

    def _next_looks(self) -> list[Look | None]:
        try:
            looks = [self._looks.get(timeout=_TURN_SECONDS)]
        except queue.Empty:
            return []
        while not self._looks.empty():
            looks.append(self._looks.get())
        return looks

    def _turn(self, keeper: Keeper, looks: list[Look], is_last: bool) -> None:
        for look in looks:
            keeper.take_look(look)
        scene, before = self._scene, self._scene_taken
        self._scene_taken = scene
        if scene and scene.devices:
            keeper.take_devices(scene.devices)
        if scene and not (before and before.sample is scene.sample):
            keeper.take_sample(scene.sample.utilisations, scene.sample.now)
        # A monitor that is told to stop has little time, and its successor will ask.
        if not (is_last and self._thread):
            self._steps.attempt("GPU hours' owners", partial(keeper.ask_docker, self._clock.now()))
        try:
            keeper.write(self._clock.now(), is_last=is_last)
        finally:
            if scene and scene is not before:
                self._steps.attempt("GPU hours' answers", partial(exchange.answer, self._root, scene.requests))


def _has_news(sent: Look, look: Look) -> bool:
    return (
        look.live.keys() != sent.live.keys()
        or look.ended.keys() != sent.ended.keys()
        or abs(look.now.booted - sent.now.booted) >= SMALLEST_JUMP
        or look.now.uptime - sent.now.uptime >= _HEARTBEAT_SECONDS
    )
