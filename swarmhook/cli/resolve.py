import sys
from dataclasses import asdict

import click

from swarmhook.node.preview import Preview, preview

from . import common_options, output

_NEXT = {"runc": "runc", "cdi": "runc, with CDI edits", "nvidia": "nvidia-container-runtime", "refused": "refused"}


@click.command(short_help="Show what the runtime would do to a spec.")
@click.argument("bundle")
@common_options.root
@common_options.as_json
def resolve(bundle: str, root: str, as_json: bool) -> None:
    """Show what the runtime would do to the spec in BUNDLE, and why. Changes nothing."""
    result = preview(root, bundle)
    if as_json:
        output.show_json(asdict(result))
    else:
        output.show(output.table(_rows(result)))
    sys.exit(1 if result.route == "refused" else 0)


def _rows(result: Preview) -> list[tuple[str, str]]:
    return [
        *(("asks", f"{name}={value}") for name, value in result.requests.items()),
        *(("leases", unit) for unit in result.units),
        *(("chose", choice) for choice in result.choices),
        *(("sets", f"{name}={value}") for name, value in result.env_changes.items()),
        *(("note", note) for note in result.notes),
        ("next", _NEXT[result.route]),
        ("why", result.reason),
    ]
