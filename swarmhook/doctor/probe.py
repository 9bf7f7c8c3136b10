"""Starting a real container for each kind, and looking at what it got."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from swarmhook.engine import client
from swarmhook.runtime import ids
from swarmhook.runtime.errors import SwarmhookError, quoted
from swarmhook.runtime.holdings import Holdings
from swarmhook.runtime.leases import LeaseBook

from .facts import Facts, Finding

if TYPE_CHECKING:
    import docker

_SECONDS = 120


def probe(facts: Facts, image: str) -> Iterator[Finding]:
    facts.local_info()
    if not facts.advertised:
        yield Finding("skip", "no GPU kind is advertised")
    for kind, entry in facts.advertised.items():
        holdings = Holdings(LeaseBook(facts.root).live())
        unit = next((unit for unit in entry.units if not holdings.blockers(unit)), None)
        if not unit:
            yield Finding("skip", f"{kind} has no free GPU")
            continue
        gpu = facts.inventory().by_uuid[ids.gpu_of(unit)]
        try:
            with client.connect(facts.root) as api:
                nodes = _device_nodes(api, image, f"{ids.variable_of(kind)}={unit}")
        except SwarmhookError as error:
            yield Finding(
                "fail",
                f"{kind}: {error.problem.message}",
                error.problem.fix or "mend the failures above, then probe again",
            )
            continue
        cards = [node for node in nodes if re.fullmatch(r"/dev/(nvidia\d+|dxg|nvgpu|nvhost-gpu)", node)]
        if cards == [f"/dev/nvidia{gpu.minor}"] or (gpu.minor is None and cards):
            yield Finding("ok", f"{kind}: the container got {cards[0]} ({gpu.name}) alone")
        else:
            problem = f"{kind}: the container got {' '.join(cards) or 'no GPU'} in place of /dev/nvidia{gpu.minor}"
            yield Finding("fail", problem, "mend the failures above, and check the CDI spec or NVIDIA's runtime")


def _device_nodes(api: "docker.APIClient", image: str, reservation: str) -> list[str]:
    import docker

    api.timeout = _SECONDS
    # The output is read back, which not every logging driver allows.
    host_config = api.create_host_config(network_mode="none", log_config={"Type": "json-file"})  # type: ignore[arg-type]
    try:
        container = api.create_container(
            image,
            entrypoint=["sh", "-c", "echo /dev/*"],
            environment=[reservation],
            host_config=host_config,
        )["Id"]
    except docker.errors.NotFound:
        raise SwarmhookError(f"the image {quoted(image)} is not on this node", "fetch it with 'docker pull'") from None
    try:
        api.start(container)
        api.wait(container, timeout=_SECONDS)
        return api.logs(container).decode(errors="replace").split()
    finally:
        api.remove_container(container, force=True, v=True)
