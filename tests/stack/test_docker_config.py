"""What the real `docker stack config` rejects."""

import json

import pytest

from swarmhook.stack import docker_config

from ..support.stacks import CONVERTIBLE, REJECTED_BY_DOCKER, count_of, service
from .commands import assert_begin_with, check, convert, t4s_in

MANY_FAULTS = """\
name: demo
services:
  model.v2:
    image: cuda
    profiles: [gpu]
    gpus: 1
    mem_limit: 4g
    depends_on:
      db: {condition: service_healthy}
  db:
    image: postgres
    profiles: [gpu]
    init: true
    environment:
      - A=b
      - PASSWORD=${DB_PASSWORD_FOR_TEST:?set it}
      - FLAG=${DEBUG:+-v}
    env_file: [absent.env]
  files:
    image: nginx
    volumes: ["${FOLDER_FOR_TEST}:/data"]
  web:
    image: nginx
    ports: ["eighty:80"]
    deploy: {resources: {limits: {cpus: 2}}}
"""


def test_one_run_lists_every_usual_fault_at_its_line(with_docker):
    assert_begin_with(
        check(with_docker, MANY_FAULTS),
        [
            "1 error a stack rejects name; remove it",
            "5 error a stack rejects profiles",
            "6 error a stack rejects gpus; 'swarmhook stack convert'",
            "7 error a stack rejects mem_limit; use deploy.resources.limits.memory",
            "8 error a stack rejects the long form of depends_on",
            "12 error a stack rejects profiles",
            "16 warning the variable DB_PASSWORD_FOR_TEST is required",
            "17 error a stack takes '${DEBUG:+-v}' for a variable, and cannot read it; a stack knows only",
            "18 warning the env_file absent.env is not here",
            "21 warning the variable FOLDER_FOR_TEST is required",
            "25 error a stack rejects cpus as a number; write it in quotes",
        ],
    )


def test_convert_prints_the_file_and_says_what_docker_still_rejects(with_docker):
    result = convert(with_docker, service("gpus: 1\npull_policy: always\n"))
    assert t4s_in(result) == [1]
    assert result.stdout.splitlines()[3] == "    pull_policy: always"
    assert "line 4 of the result: app: a stack rejects pull_policy" in result.stderr
    assert "the result will not work as it is" in result.stderr


def test_a_refused_conversion_says_it_too(with_docker):
    result = convert(with_docker, service("gpus: all\nprofiles: [gpu]\n"))
    note, error = result.stderr.splitlines()
    assert note.startswith("note: -:5: app: a stack rejects profiles") and "--all 1" in error


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_docker_accepts_every_conversion(with_docker, name):
    converted = convert(with_docker, CONVERTIBLE[name]).stdout
    report = json.loads(with_docker.cli("stack", "check", "--json", "-", input=converted).stdout)
    assert (report["docker_checked"], report["problems"]) == (True, [])


@pytest.mark.parametrize("source", REJECTED_BY_DOCKER)
def test_what_swarmhook_explains_is_not_said_twice(with_docker, source):
    both = check(with_docker, source)
    (with_docker.bin / "docker").unlink()
    assert both == check(with_docker, source) != []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (service("image: again\n"), "4 error Docker says: yaml:"),
        (service("", head="version: '2.4'\n"), "1 error a stack's version is 3 or later"),
        (service("", head="version: 3.8\n"), "1 error a stack's version is 3 or later, and in quotes; remove"),
        (service("labels: {a.b: [c]}\n"), "1 error Docker says: services.app.labels.a.b must be"),
        (service("ports: ['eighty:80']\n"), "1 error Docker says: "),
        (service("imgae: cuda\n"), "4 error a stack rejects imgae; remove it, or check its spelling"),
    ],
)
def test_other_shapes_of_complaint(with_docker, source, expected):
    assert_begin_with(check(with_docker, source), [expected])


def test_an_env_file_is_looked_for_beside_the_stack_file(with_docker):
    (with_docker.folder / "app.env").write_text("A=b\n")
    (with_docker.folder / "stack.yaml").write_text(service("env_file: [app.env]\n"))
    result = with_docker.cli("stack", "check", with_docker.folder / "stack.yaml")
    assert (result.exit_code, result.stdout) == (0, "")


def test_without_docker_it_says_so(machine):
    assert "'docker stack config' has not seen the file" in machine.cli("stack", "check", "-", input=count_of(1)).stderr


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo unknown command >&2; exit 125", "cannot check stack files (unknown command)"),
        ("exec /bin/sleep 60", "given up"),
    ],
)
def test_a_docker_that_cannot_answer_does_not_fail_the_file(machine, monkeypatch, script, words):
    if "sleep" in script:
        monkeypatch.setattr(docker_config, "SECONDS", 0.2)
    machine.install("docker", f"#!/bin/sh\n{script}\n")
    (found,) = check(machine, count_of(1))
    assert found.startswith("1 warning") and words in found


def test_what_only_the_version_forbids_is_blamed_on_the_version(with_docker):
    (found,) = check(with_docker, 'version: "3.3"\n' + service("init: true\n"))
    assert found.startswith("1 error Docker says:") and found.endswith("remove the line with version")


def test_convert_removes_a_version_that_forbids_a_key(with_docker):
    source = 'version: "3.7"\n' + service("deploy: {placement: {max_replicas_per_node: 1}}\n")
    result = convert(with_docker, source)
    assert result.stdout == source.partition("\n")[2] and "-:1: removed the version" in result.stderr
    assert convert(with_docker, source.replace("3.7", "3.8")).stdout.startswith('version: "3.8"')


@pytest.mark.parametrize("missing", ["volumes: ['${DATA_FOR_TEST}:/data']\n", "env_file: absent.env\n"])
def test_what_this_machine_lacks_is_a_warning_and_hides_no_error(with_docker, missing):
    assert_begin_with(check(with_docker, service(missing)), ["4 warning the "])
    found = check(with_docker, service(missing + "healthcheck: {retry: 2}\n"))
    assert_begin_with(found, ["1 error Docker says: services.app.healthcheck", "4 warning the "])
    assert convert(with_docker, service(missing, head='version: "3.8"\n')).stdout.startswith("version")


def test_a_required_variable_under_an_anchor_is_a_warning(with_docker):
    source = service("environment: *env\n", head="x-env: &env {TOKEN: '${TOKEN_FOR_TEST:?}'}\n")
    assert_begin_with(check(with_docker, source), ["1 warning the variable TOKEN_FOR_TEST is required"])
