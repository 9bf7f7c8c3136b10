"""runc's command line. The front script is generated from the same tables."""

from __future__ import annotations

CREATING_VERBS = ("create", "run", "restore")
BUNDLE_FLAGS = ("b", "bundle")
INFO_FLAGS = ("h", "help", "v", "version")
VALUE_FLAGS = (
    *("root", "log", "log-format", "rootless", "criu"),
    *("log-level", "cgroup-manager"),  # crun's
    *("console-socket", "pidfd-socket", "pid-file", "preserve-fds"),
    *("image-path", "work-path", "manage-cgroups-mode", "empty-ns", "lsm-profile", "lsm-mount-context"),
)


class RuncCall:
    def __init__(self, arguments: list[str]) -> None:
        words: list[str] = []
        values: dict[str, str] = {}
        asks_for_info = False
        rest = iter(arguments)
        for argument in rest:
            if argument == "--" and words:
                words.extend(rest)
            elif not argument.startswith("-"):
                words.append(argument)
            else:
                name, equals, value = argument[1:].removeprefix("-").partition("=")
                asks_for_info |= name in INFO_FLAGS and not equals
                if name in BUNDLE_FLAGS or name in VALUE_FLAGS:
                    values["bundle" if name in BUNDLE_FLAGS else name] = value if equals else next(rest, "")

        self.verb = words[0] if words else ""
        self.container = words[1] if len(words) > 1 else ""
        self.creates = self.verb in CREATING_VERBS and not asks_for_info
        self.bundle = values.get("bundle") or "."
        self.log = values.get("log", "")
        self.logs_json = values.get("log-format") == "json"
