"""Keeps the books: takes each look at the leases, asks Docker what is still open, and writes it all down."""

from swarmhook.runtime.errors import SwarmhookError
from swarmhook.runtime.shapes import Lease

from . import accounts, book_file, ledger
from .book import Book
from .clock import Instant
from .entries import Gap
from .fractions import Devices
from .idle import Utilisations
from .lease_watch import Look
from .periods import HOUR

# The most that a power cut can cost a running job. Every start, end and sample is saved at once.
SAVE_SECONDS = 60
# Looks that lie further apart mean that the process was stopped, or the machine asleep.
LONGEST_PAUSE = 15
_ASK_SECONDS = 1
_RETRY_SECONDS = 10


class Keeper:
    """Needs the book's lock. Its deadlines are by uptime."""

    def __init__(self, root: str, now: Instant) -> None:
        self._root = root
        self._has_lost_its_book = False
        self._book = self._open_book(now)
        self._has_looked = False
        self._sampled: float | None = None
        self._has_news = True
        self._saved = now.uptime
        self._ask_after = 0.0
        self._write_after = 0.0
        self._write_error: SwarmhookError | None = None

    def _open_book(self, now: Instant) -> Book:
        try:
            if book := book_file.load(self._root):
                return book
            if not ledger.files_by_month(self._root):
                return Book(gaps=[Gap("new", 0, now.wall)])
        except book_file.Damaged:
            pass  # the gap below says so in every report
        self._has_lost_its_book = True
        return Book(gaps=[Gap("damaged", now.wall - HOUR, now.wall)])

    def live_leases(self, now: Instant) -> list[Lease]:
        return self._book.live_leases(now)

    def take_look(self, look: Look) -> None:
        before = self._book.looked
        if self._has_lost_its_book and not self._has_looked:
            self._book.counted = list(look.ended)  # they may be in the ledger already
        is_continuous = before is not None and look.now.uptime - before.uptime <= LONGEST_PAUSE
        if self._book.advance(look, was_watching=self._has_looked and is_continuous):
            self._has_news = True
        self._has_looked = True

    def take_devices(self, devices: Devices) -> None:
        if self._book.measure(devices):
            self._has_news = True

    def take_sample(self, utilisations: Utilisations, now: Instant) -> None:
        """The first has no earlier one to reach back to, and stands for a second."""
        self._book.sample(utilisations, now, 1 if self._sampled is None else now.uptime - self._sampled)
        self._sampled = now.uptime
        if self._book.runs:
            self._has_news = True

    def ask_docker(self, now: Instant) -> None:
        questions = self._book.questions()
        if not questions or now.uptime < self._ask_after:
            return
        self._ask_after = now.uptime + _RETRY_SECONDS
        if heard := accounts.ask(self._root, questions):
            self._ask_after = now.uptime + _ASK_SECONDS
            self._book.hear(heard, now)
            self._has_news = True

    def write(self, now: Instant, *, is_last: bool = False) -> None:
        """While the disk refuses, the entries wait in memory, and each call raises the same error."""
        book = self._book
        book.close_what_is_due()
        is_due = self._has_news or book.spans or book.gaps or now.uptime - self._saved >= SAVE_SECONDS
        if is_last or (is_due and now.uptime >= self._write_after):
            try:
                self._write()
                self._write_error, self._has_news, self._saved = None, False, now.uptime
            except SwarmhookError as error:
                self._write_error, self._write_after = error, now.uptime + _RETRY_SECONDS
                book.shed_excess()
        if self._write_error:
            raise self._write_error.problem.error()

    def _write(self) -> None:
        """The book first, with the entries still in it. After a kill, the very same entries are written again."""
        book = self._book
        book_file.save(self._root, book)
        if book.spans or book.gaps:
            ledger.write(self._root, book.spans, book.gaps)
            book.spans, book.gaps = [], []
            book_file.save(self._root, book)
