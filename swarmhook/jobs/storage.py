"""Finding and changing jobs in the swarm.

Each change names the version of the service that it was made from. So of two monitors, or a monitor and a user, that
act on one job at once, only the first succeeds, and the other looks again.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING

from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.labels import JOB_LABEL
from swarmhook.base.shapes import Json
from swarmhook.base.words import quoted
from swarmhook.engine import client
from swarmhook.formats import times
from swarmhook.swarm import services, state

from . import service
from .job import Job, config_name, config_of, jobs_in, of_config
from .record import CANCELLED, Record

if TYPE_CHECKING:
    import docker

_MOST_TRIES = 20


class NoSuchJob(SwarmhookError):
    pass


def submit(api: "docker.APIClient", spec: Json, login: bytes | None) -> None:
    name = spec["Name"]
    if _configs(api, {"name": config_name(name)}) or not services.create(api, spec, login):
        fix = f"choose another --name, or remove an old job with 'swarmhook job rm {name}'"
        raise SwarmhookError(f"a job or service named {quoted(name)} exists already", fix)


def find(api: "docker.APIClient", name: str) -> Job:
    """It asks only about this job, since many users may be waiting for theirs.

    The service comes first, because it is removed only after the config has been written.
    """
    live = _live_job(api, name)
    if job := live or next(map(of_config, _configs(api, {"name": config_name(name)})), None):
        return job
    raise NoSuchJob(f"there is no job {quoted(name)}", "'swarmhook job ls' lists them")


def _live_job(api: "docker.APIClient", name: str) -> Job | None:
    """The job that is a service of exactly this name.

    Docker would also take the name for the start of a service's id.
    """
    import docker

    try:
        raw = api.inspect_service(name)  # type: ignore[no-untyped-call]
        if raw["Spec"]["Name"].lower() != name.lower():
            return None
        tasks = api.tasks({"service": raw["ID"]})  # type: ignore[no-untyped-call]
    except docker.errors.NotFound:
        return None
    except docker.errors.APIError as error:
        if "is ambiguous" in str(error):
            return None
        raise
    nodes = api.nodes({"id": sorted({task.get("NodeID") or "none" for task in tasks})}) if tasks else []
    jobs, problems = jobs_in(state.build(nodes, [raw], tasks))
    if problems:
        raise NoSuchJob(problems[0].message, problems[0].fix)
    if not jobs and not _configs(api, {"name": config_name(name)}):
        raise NoSuchJob(f"{quoted(name)} is a service, not a job", "use 'docker service'")
    return jobs[0] if jobs else None


def _configs(api: "docker.APIClient", filters: dict[str, str]) -> list[Json]:
    found: list[Json] = api.configs({"label": JOB_LABEL, **filters})  # type: ignore[no-untyped-call]
    return found


def archived(api: "docker.APIClient", live: list[Job]) -> tuple[list[Job], list[Problem]]:
    """The ended jobs other than these, in the order of their ends, and what is wrong with any that cannot be read."""
    jobs, problems = [], []
    names = {job.name for job in live}
    for config in _configs(api, {}):
        try:
            jobs.append(of_config(config))
        except SwarmhookError as error:
            problems.append(error.problem)
    return sorted((job for job in jobs if job.name not in names), key=lambda job: job.ended), problems


def every_job(api: "docker.APIClient") -> list[Job]:
    """The live jobs and the ended ones, without their tasks."""
    live = jobs_in(state.build([], api.services({"label": JOB_LABEL}), []))[0]  # type: ignore[no-untyped-call]
    return [*live, *archived(api, live)[0]]


def archive(api: "docker.APIClient", job: Job) -> None:
    """Moves an ended job's record into a config. A crash between the two steps leaves both, and loses nothing."""
    config = config_of(job)
    for earlier in _configs(api, {"name": config["Name"]}):
        if earlier["Spec"]["Data"] == config["Data"]:
            break
        _remove_config(api, earlier["ID"])
    else:
        response = api.post(client.url_of(api, "/configs/create"), json=config, timeout=client.TIMEOUT_SECONDS)
        if response.status_code == HTTPStatus.CONFLICT:
            return  # another manager is at the same work
        services.check(response, f"store the record of the job {job.name}")
    services.remove(api, job.id)


def _remove_config(api: "docker.APIClient", name_or_id: str) -> None:
    import docker

    with suppress(docker.errors.NotFound):
        api.remove_config(name_or_id)  # type: ignore[no-untyped-call]


def change(api: "docker.APIClient", name: str, edit: Callable[[Record], Record]) -> bool:
    """False if the job has ended. It needs no monitor."""
    for _ in range(_MOST_TRIES):
        job = find(api, name)
        if job.record.end or not job.service:
            return False
        if services.update(api, job.service, service.with_record(job, edit(job.record))):
            return True
    raise SwarmhookError(f"the job {name} kept changing, and was left as it is", "try again")


def cancel(api: "docker.APIClient", name: str) -> bool:
    # A job's times are the managers', and a laptop's clock may be far from theirs.
    now = times.parse_date(str(api.info().get("SystemTime"))) or time.time()
    return change(api, name, lambda record: record.ended("cancelled", CANCELLED, "it was cancelled", now))


def remove(api: "docker.APIClient", job: Job) -> None:
    """Removes an ended job's record. Its output is on its nodes, which are told apart from this."""
    if not job.record.end:
        fix = f"first run 'swarmhook job cancel {job.name}'"
        raise SwarmhookError(f"the job {job.name} is {job.record.state}", fix)
    if job.service:
        services.remove(api, job.id)
    _remove_config(api, config_name(job.name))
