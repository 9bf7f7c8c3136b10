"""Submitting a job: what its options mean on this cluster, and whether it could ever run there."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from swarmhook.base import ids, paths
from swarmhook.base.errors import Problem, SwarmhookError
from swarmhook.base.shapes import Json
from swarmhook.base.words import brief, listed, quoted
from swarmhook.formats.text import nearest
from swarmhook.node import devices, network_mounts
from swarmhook.node.cards import Card
from swarmhook.swarm import cuda_devices

from . import docker_options, feasibility, image, service, storage, terminal, view
from .docker_options import Options
from .record import Need, Record
from .view import View

if TYPE_CHECKING:
    import docker

# Where the cards of other vendors are.
_CARD_PATHS = ("/dev/kfd", "/dev/dri", "/dev/accel")


def submit(api: "docker.APIClient", name: str, record: Record, options: Options, *, asks_for_gpus: bool) -> list[str]:
    """Returns what its owner should know. Unless it `asks_for_gpus`, another vendor's card can be its only one."""
    template = docker_options.template(options)
    seen = view.of_the_nodes(api)
    login = image.login_for(api, options.image)
    resolved = image.resolve(api, options.image, login)
    template["ContainerSpec"].update(Image=resolved.reference, Secrets=[_secret(api, each) for each in options.secret])

    need = replace(record.need, architectures=resolved.architectures, ports=_ports_of_the_node(options))
    kinds_by_device = {device: _kind_that_offers(device, seen) for device in options.device}
    need = _with_devices(need, kinds_by_device, asks_for_gpus=asks_for_gpus)
    need = _with_folders(api, need, options, seen)
    if never := feasibility.why_never(need, seen.capacities):
        raise SwarmhookError(f"the job was not submitted, because {never.message}", never.fix)
    for mount in options.mounts:
        if mount.is_here and not os.path.exists(mount.source):
            os.makedirs(mount.source)  # as docker run does

    own_variables = tuple(variable for variable in service.VARIABLES if variable in options.variables)
    published = [] if options.network == service.HOST_NETWORK else options.ports
    record = replace(record, need=need, own_variables=own_variables)
    storage.submit(api, service.new(name, record, template, published), login)
    notes = list(_notes(record, options, kinds_by_device, seen))
    if resolved.differs_here:
        message = f"the job gets {brief(options.image)} from its registry, which differs from this machine's"
        notes.append(Problem(message, "if you built it here, cancel the job, push the image and submit it again"))
    return list(map(str, notes))


def _secret(api: "docker.APIClient", name: str) -> Json:
    known = {each["Spec"]["Name"]: each["ID"] for each in api.secrets()}
    if name not in known:
        close = nearest(name, known)
        fix = f"did you mean {close}?" if close else f"make it with 'docker secret create {name} FILE'"
        raise SwarmhookError(f"the swarm has no secret {quoted(name)}", fix)
    return {"SecretID": known[name], "SecretName": name, "File": {"Name": name, "UID": "0", "GID": "0", "Mode": 0o444}}


def _ports_of_the_node(options: Options) -> tuple[str, ...]:
    """The node's ports that the job takes. On the node's own network, those are the ports that it listens on."""
    if options.network != service.HOST_NETWORK:
        return tuple(f"{port['PublishedPort']}/{port['Protocol']}" for port in options.ports if port["PublishedPort"])
    for port in options.ports:
        if port["PublishedPort"] not in (0, port["TargetPort"]):
            fix = f"write -p {port['TargetPort']}, or have the program listen on {port['PublishedPort']}"
            raise SwarmhookError("a job on its node's own network cannot publish a port under another number", fix)
    ports = [f"{port['TargetPort']}/{port['Protocol']}" for port in options.ports]
    if meeting_port := ids.whole_number(options.variables.get("MASTER_PORT", "")):
        ports.append(f"{meeting_port}/tcp")
    return tuple(dict.fromkeys(ports))


def _with_devices(need: Need, kinds_by_device: dict[str, str], *, asks_for_gpus: bool) -> Need:
    kinds = {kind: device for device, kind in kinds_by_device.items()}
    cards = [kind for kind in kinds if kind.lower().startswith("gpu") or kinds[kind].startswith(_CARD_PATHS)]
    if cards and not need.kinds and not asks_for_gpus:
        need = replace(need, kinds=(cards[0],))
    others = {**dict.fromkeys((kind for kind in kinds if kind not in need.kinds), 1), **dict(need.others)}
    return replace(need, others=tuple(others.items()))


def _kind_that_offers(device: str, seen: View) -> str:
    if device.startswith(("/dev/nvidia", "nvidia.com/")):
        raise SwarmhookError(f"--device {quoted(device)} names a card, and the queue chooses those", "write --gpus 1")
    name = _name_of(device)
    kinds = sorted({kind for card in _devices_in(seen) if _has_device(card, device) for kind in card.kinds})
    renamed = [path for card in _devices_in(seen) for path in card.paths if path.startswith(f"{name}:/")]
    if not kinds and renamed:
        raise SwarmhookError(
            f"{quoted(name)} is offered under another name", f"write --device {brief(renamed[0], 200)}"
        )
    if not kinds:
        fix = f"on each drained node that has it, run 'sudo swarmhook configure --device KIND={brief(name)} --restart'"
        raise SwarmhookError(f"no node offers the device {quoted(name)}", fix)
    if len(kinds) > 1:
        fix = f"write --reserve {kinds[0]}=1 in its place"
        raise SwarmhookError(f"{quoted(name)} is in the kinds {listed(kinds)}", fix)
    return kinds[0]


def _devices_in(seen: View) -> list[Card]:
    return [card for report in seen.cluster.reports.values() for card in report.cards if not card.is_gpu]


def _name_of(device: str) -> str:
    return (devices.name_of(device) or device).removesuffix("=all")


def _has_device(card: Card, device: str) -> bool:
    """Whether it has that path or CDI name, something below it, or a folder above it."""
    name = _name_of(device)
    is_in_its_folder = any(name.startswith(f"{path}/") for path in card.paths)
    return is_in_its_folder or any(f"{each}/".startswith((f"{name}/", f"{name}=")) for each in (card.uuid, *card.paths))


def _with_folders(api: "docker.APIClient", need: Need, options: Options, seen: View) -> Need:
    """The need, limited to the nodes that have this machine's folders.

    A job must never get another folder of the same name.
    """
    folders = [mount.source for mount in options.mounts if mount.is_here]
    if not folders:
        return need
    mounts = {folder: network_mounts.behind(paths.root_from_environment(), folder) for folder in folders}
    local = [folder for folder in folders if not all(mounts[folder])]
    here = terminal.this_node(api, seen.swarm.nodes)
    if local and not here:
        raise SwarmhookError(
            f"{quoted(local[0])} is only on this machine, which is not in the swarm",
            "submit the job on a node that has the folder, or copy it to the nodes and give its full path there",
        )
    needed = () if local else tuple(sorted(set().union(*mounts.values())))
    return replace(need, home_node=here.id if here else "", network_mounts=needed)


def _notes(record: Record, options: Options, kinds_by_device: dict[str, str], seen: View) -> Iterator[Problem]:
    need = record.need
    if options.interactive and not record.has_terminal and not record.seconds:
        yield Problem(
            "with -d no terminal ends this job, so a shell keeps its cards until it is cancelled", "add --time"
        )
    for device, kind in kinds_by_device.items():
        if not all(_has_device(card, device) for card in _devices_in(seen) if kind in card.kinds):
            message = f"--device {quoted(device)} asks for any one {kind}, which may have another path"
            yield Problem(message, f"for several, write --kind {kind} --gpus N, or --reserve {kind}=N")
    if need.home_node and not need.network_mounts:
        node = seen.cluster.name_of(need.home_node)
        yield Problem(f"the job runs only on {node}, because it mounts a folder from that machine's own disk")
    for mount in options.mounts:
        is_below_here = f"{mount.source}/".startswith(os.getcwd() + "/")
        if mount.type == "bind" and is_below_here and not mount.is_here and not need.home_node:
            fix = f"for the folder on this machine, write ./{os.path.relpath(mount.source)}".removesuffix("/.")
            yield Problem(f"{mount.source} means that path on whichever node runs the job", fix)
    yield from feasibility.unknown_kinds(list(need.kinds), seen.capacities)
    selection = options.variables.get(cuda_devices.NAME)
    if need.gpus and selection is not None and (mistake := cuda_devices.mistake(selection, need.gpus)):
        yield mistake
    if seen.standstill:
        yield seen.standstill
