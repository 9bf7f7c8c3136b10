import sys

import click

from swarmhook.doctor import checks
from swarmhook.runtime.errors import counted

from . import options, output

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": ""}


@click.command(short_help="Check the whole chain from driver to task on this node.")
@click.option("--probe", metavar="IMAGE", help="Also start IMAGE once for each kind that has a free GPU.")
@options.root
@options.as_json
def doctor(probe: str | None, root: str, as_json: bool) -> None:
    """Compare the hardware, the files and the running daemon. Exits 1 on a failure."""
    results = []
    for name, finding in checks.run(root, probe):
        results.append({"check": name, **vars(finding)})
        if not as_json:
            lead = f"{finding.status:<5}{name:<12}"
            fix = output.hanging("fix: ".rjust(len(lead)), finding.fix) if finding.fix else []
            output.show([*output.hanging(lead, finding.message, colour=_COLOURS[finding.status]), *fix])
    failures, warnings = (sum(result["status"] == status for result in results) for status in ("fail", "warn"))
    if as_json:
        output.show_json({"healthy": not failures, "checks": results})
    else:
        output.show(["", f"{counted(failures, 'failure')}, {counted(warnings, 'warning')}"])
    sys.exit(1 if failures else 0)
