import click

from . import options, output


@click.command(short_help="Print this node's GPU metrics for Prometheus.")
@options.root
def metrics(root: str) -> None:
    """Print this node's GPU metrics in Prometheus' text format.

    'swarmhook monitor' publishes the same at each pass, with --textfile or --listen.
    """
    from swarmhook.monitor import publisher  # prometheus_client would slow every other command's start

    measurement = publisher.measure(root)
    click.echo(measurement.text, nl=False)
    for problem in measurement.problems:
        output.tell(str(problem), "warning: ")
