"""Staying with a job that was just submitted: showing its output, or giving it this terminal."""

import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

from swarmhook.base.errors import SwarmhookError
from swarmhook.engine import client
from swarmhook.jobs import storage, terminal
from swarmhook.jobs.queue import RENEWAL_SECONDS
from swarmhook.jobs.streaming import Output

from . import job_watch, output

_FAILING_SECONDS = 5


def with_output(name: str, copier: Output | None = None) -> int:
    """Returns its exit status. A second Ctrl-C, or a lost terminal, leaves the job to itself."""
    copier = copier or Output(output.tell, is_new=True)
    try:
        return job_watch.until_it_ends(name, copier).status
    except KeyboardInterrupt:
        return _cancel_and_wait(name, copier)


def _cancel_and_wait(name: str, copier: Output) -> int:
    _cancel(name)
    output.tell(f"Cancelled the job {name}, and waiting for it to stop.")
    return job_watch.until_it_ends(name, copier).status


def _cancel(name: str) -> None:
    try:
        with client.connect_to_manager() as api:
            storage.cancel(api, name)
    except SwarmhookError as error:
        raise SwarmhookError(f"the job {name} was not cancelled: {error.problem.message}", error.problem.fix) from None


def with_terminal(name: str) -> int:
    """Returns its exit status. The job is cancelled when the terminal is lost, by us or else by the leader."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    threading.Thread(target=_keep_renewing, args=(name,), daemon=True).start()
    copier = Output(output.tell, is_new=True)
    try:
        _attach(name, copier)
        return with_output(name, copier)
    except KeyboardInterrupt:
        return _cancel_and_wait(name, copier)
    except (SystemExit, SwarmhookError):
        _cancel(name)
        raise


def _keep_renewing(name: str) -> None:
    while not threading.Event().wait(RENEWAL_SECONDS):
        with suppress(SwarmhookError), client.connect_to_manager() as api:
            # Swarm would forget a task that waits to be placed, if its service changed meanwhile.
            if storage.find(api, name).record.state != "starting":
                storage.change(api, name, lambda record: replace(record, renewals=record.renewals + 1))


def _attach(name: str, copier: Output) -> None:
    """A job that has already ended has its output shown in the ordinary way."""
    job = job_watch.until_it_runs(name)
    run = job.record.active_run
    if not run or not any(task.state == "running" for task in job.tasks_of(run)):
        return
    with client.connect_to_manager() as api:
        target = terminal.target_of(api, job)
    # Docker attaches only to what comes next.
    if target.docker("logs", target.container):
        output.tell(str(target.unreachable("attach", target.container)), "error: ")
    else:
        began = time.monotonic()
        # Docker fails at once if the job has just ended. Its output is then shown in the ordinary way.
        if target.docker("attach", target.container) != 1 or time.monotonic() - began > _FAILING_SECONDS:
            copier.skip(run)
    if not job_watch.ends_within(name, seconds=5):
        output.tell(
            f"The job {name} goes on while this command waits, and Ctrl-C cancels it. "
            f"For another shell in it, run 'swarmhook job exec -it {name} bash'."
        )
