"""The command line: the only place that prints or exits, beside the two entry points."""
