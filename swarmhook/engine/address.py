"""Where this node's dockerd listens."""

import os
from contextlib import suppress
from typing import Any

from swarmhook.runtime.errors import SwarmhookError

from . import daemon_json, dockerd_flags, systemd

SYSTEM_SOCKET = "/var/run/docker.sock"
_UNIX, _TCP, _FROM_SYSTEMD = "unix://", "tcp://", "fd://"


def of_local_daemon(root: str) -> str | None:
    """None if it listens only with TLS, for which we have no certificate."""
    startup = dockerd_flags.Startup()
    in_file: dict[str, Any] = {}
    with suppress(SwarmhookError):
        startup = dockerd_flags.current(root)
        in_file = daemon_json.load(root + startup.daemon_json).data
    hosts = startup.values("hosts")
    if not hosts and isinstance(in_file.get("hosts"), list):
        hosts = [str(host).strip() for host in in_file["hosts"]]

    # Those that were named come first: systemd's socket may be there with nobody behind it.
    sockets = [host.removeprefix(_UNIX) or SYSTEM_SOCKET for host in hosts if host.startswith(_UNIX)]
    if any(host.startswith(_FROM_SYSTEMD) for host in hosts) and not os.path.exists(root + SYSTEM_SOCKET):
        sockets += systemd.properties(root, systemd.SOCKET, "Listen").get("Listen", "").split()[:1]
    for path in sockets:
        if os.path.exists(root + path):
            return _UNIX + root + path

    listens_only_on_tcp = bool(hosts) and all(host.startswith(_TCP) for host in hosts)
    if root or not listens_only_on_tcp:
        return _UNIX + root + SYSTEM_SOCKET
    if any(in_file.get(key) or any(flag.key == key for flag in startup.flags) for key in ("tls", "tlsverify")):
        return None
    return hosts[0].replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]")
