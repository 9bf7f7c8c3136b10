"""A stand-in for Docker's API on a private Unix socket, and the records that it serves."""

import base64
import gzip
import json
import os
import re
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

from swarmhook.node import reports
from swarmhook.swarm import placeholders, relay, task_logs
from swarmhook.swarm.images import Image

NO_REPORT = object()


@dataclass
class Log:
    """What a task has printed. It is served as Docker serves it: the last entries, each in a frame."""

    text: bytes
    later: bytes = b""  # what it prints while its log is followed
    complaint: bytes = b""  # Docker's own, in place of the rest

    def tail(self, number):
        if self.complaint:
            return struct.pack(">B3xI", 3, len(self.complaint)) + self.complaint
        entries = self._entries(self.text)
        return b"".join([*(entries if number == "all" else entries[-int(number) :]), *self._entries(self.later)])

    @staticmethod
    def _entries(text):
        size = task_logs.ENTRY_SIZE
        lines = text.splitlines(keepends=True)
        entries = [line[start : start + size] for line in lines for start in range(0, len(line), size)]
        return [struct.pack(">B3xI", 1, len(entry)) + entry for entry in entries]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path, _, query = re.sub(r"^/v[\d.]+", "", self.path).partition("?")
        self.server.calls.append(path)
        if path.startswith(("/images/", "/services/")) and path not in self.server.replies:
            self.send_error(404)
            return
        body = self.server.replies[path]
        if callable(body):
            body = body()
        if body is None:
            self.server.closing.wait()
            return
        if isinstance(body, Iterator):
            self._stream(body)
            return
        if isinstance(body, Log):
            body = body.tail(parse_qs(query).get("tail", ["all"])[0])
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(BrokenPipeError):
            self.wfile.write(body)

    def _stream(self, pieces):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with suppress(OSError):
            for piece in pieces:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.close_connection = True

    def do_POST(self):
        path, _, query = re.sub(r"^/v[\d.]+", "", self.path).partition("?")
        self.server.on_post(path, parse_qs(query))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 256


def info(manager=True, **more):
    swarm = {"LocalNodeState": "active", "ControlAvailable": manager}
    usual = {"ServerVersion": "29.7.2", "DefaultRuntime": "runc", "CgroupDriver": "cgroupfs", "Swarm": swarm}
    return {"Name": os.uname().nodename, **usual, **more}


def _as_dockerd_reads(kind, value):
    return named_resource(kind, int(value) if value.isdigit() else value)


def info_after_reading(daemon_json, **more):
    named = [_as_dockerd_reads(*entry.split("=")) for entry in daemon_json.get("node-generic-resources", ())]
    settings = {"Runtimes": daemon_json.get("runtimes", {}), "Labels": daemon_json.get("labels", [])}
    default = daemon_json.get("default-runtime", "runc")
    return info(**{"GenericResources": named, "DefaultRuntime": default, **settings, **more})


@contextmanager
def serve(socket, **replies):
    """A reply of None never comes, a function is called for one, and an iterator is streamed.

    `replies` may be changed while it runs."""
    usual = {"version": {"ApiVersion": "1.45"}, "info": info(), "containers/json": [], "nodes": [], "services": []}
    usual["configs"] = []
    with _Server(str(socket), _Handler) as server:
        server.calls, server.closing = [], threading.Event()
        server.replies = {f"/{path}": reply for path, reply in {**usual, "tasks": [], **replies}.items()}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            os.unlink(socket)


def named_resource(kind, value):
    if isinstance(value, int):
        return {"DiscreteResourceSpec": {"Kind": kind, **({"Value": value} if value else {})}}
    return {"NamedResourceSpec": {"Kind": kind, "Value": value}}


def _resources(by_kind):
    lists = {kind: values if isinstance(values, list) else [values] for kind, values in by_kind.items()}
    return [named_resource(kind, value) for kind, values in lists.items() for value in values]


def node(name, offers, state="ready", availability="active", labels=None, manager=None):
    """`manager` is the version of Docker on a node that is one."""
    resources = {"NanoCPUs": 8 * 10**9, "MemoryBytes": 2**35, "GenericResources": _resources(offers)}
    platform = {"OS": "linux", "Architecture": "x86_64"}
    engine = {"Labels": {}, "EngineVersion": manager or "29.7.2"}
    return {
        "ID": f"id-{name}",
        "Spec": {"Role": "manager" if manager else "worker", "Availability": availability, "Labels": labels or {}},
        "Description": {"Hostname": name, "Platform": platform, "Resources": resources, "Engine": engine},
        "Status": {"State": state, "Addr": "192.0.2.7"},
    }


def service(name, wants, replicas=1, placement=None, job=False, **reservations):
    template = {
        "ContainerSpec": {"Image": f"registry.example/{name}:1@sha256:{'0' * 64}", "Args": ["python3", "serve.py"]},
        "Resources": {"Reservations": {"GenericResources": _resources(wants), **reservations}},
        "Placement": placement or {},
    }
    mode = {"Global": {}} if replicas is None else {"Replicated": {"Replicas": replicas}}
    if job:
        mode = {"ReplicatedJob": {"MaxConcurrent": replicas, "TotalCompletions": replicas}}
    return {"ID": f"id-{name}", "Spec": {"Name": name, "TaskTemplate": template, "Mode": mode}}


def task(of, slot, on=None, holds=None, state=None, error="", created=0):
    state = state or ("running" if on else "pending")
    stamp = f"2026-01-01T00:00:{created:02}.000000000Z"
    container = {"ContainerID": "c" * 64, "PID": 4242}
    desired = "complete" if "ReplicatedJob" in of["Spec"]["Mode"] else "running"
    return {
        "ID": f"{of['ID']}-{slot}-{on}-{created}",
        "CreatedAt": stamp,
        "UpdatedAt": stamp,
        "ServiceID": of["ID"],
        "Spec": of["Spec"]["TaskTemplate"],
        **({"Slot": slot} if slot else {}),
        **({"NodeID": f"id-{on}"} if on else {}),
        "Status": {"State": state, "Err": error, "Timestamp": stamp, "ContainerStatus": container},
        "DesiredState": "shutdown" if state in ("failed", "rejected", "shutdown") else desired,
        "GenericResources": _resources(holds or {}),
    }


def own_service(spec):
    return {"ID": f"id-{spec['Name']}", "Version": {"Index": 1}, "Spec": spec}


def placeholder(on, kind, size, name=None, image="busybox"):
    wanted = placeholders.Placeholder(name or f"swarmhook-hold-{on}-{kind}-{size}", f"id-{on}", kind, size)
    return own_service(placeholders.specification(wanted, image))


def relay_line(data, uptime):
    packed = base64.b64encode(gzip.compress(data)) if data else b""
    return b"<%d %s>\n" % (uptime, packed)


def with_relay(replies, reports_by_node, age=0):
    """The replies, with a relay that runs on these nodes.

    Each has a Report written `age` seconds ago, the bytes of a file, a Log, NO_REPORT, or None if it never answers.
    """
    relay_service = own_service(relay.specification(Image("busybox", "busybox"), []))
    tasks = {name: task(relay_service, None, name) for name in reports_by_node}
    logs = {f"tasks/{tasks[name]['ID']}/logs": _relay_log(report, age) for name, report in reports_by_node.items()}
    services = [*replies.get("services", ()), relay_service]
    return {**replies, **logs, "services": services, "tasks": [*replies.get("tasks", ()), *tasks.values()]}


def _relay_log(report, age):
    if report is None or isinstance(report, Log):
        return report
    uptime = 10**6
    if isinstance(report, reports.Report):
        now = reports.stamped(report)
        report = reports.encode(replace(now, written=now.written - age, uptime=uptime - age))
    line = relay_line(b"" if report is NO_REPORT else report, uptime)
    return Log(line * 3, later=line)


def large_cluster(node_count):
    """Full nodes of 8 GPUs, with 10 tasks to a node, a fifth of which wait."""
    uuids = {f"n{n}": [f"GPU-{n:08x}-0000-0000-0000-{g:012x}" for g in range(8)] for n in range(node_count)}
    services = [service(f"s{number}", {"gpu_t4": 1}, replicas=node_count) for number in range(10)]
    places = list(enumerate(uuids.items(), 1))
    tasks = [task(services[g], slot, name, {"gpu_t4": held[g]}) for slot, (name, held) in places for g in range(8)]
    tasks += [task(waiting, slot, error="no suitable node") for waiting in services[8:] for slot, _ in places]
    return {
        "nodes": [node(name, {"gpu_t4": held}) for name, held in uuids.items()],
        "services": services,
        "tasks": tasks,
    }
