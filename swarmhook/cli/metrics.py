import click

from swarmhook.monitor.metrics import measure

from . import common_options, output


@click.command(short_help="Print this node's GPU metrics for Prometheus.")
@common_options.root
def metrics(root: str) -> None:
    """Print this node's GPU metrics in Prometheus' text format.

    'swarmhook monitor' publishes the same at each pass, with --textfile or --listen.
    """
    text, problems = measure(root)
    click.echo(text, nl=False)
    for problem in problems:
        output.tell(str(problem), "warning: ")
