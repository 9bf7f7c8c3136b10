"""This machine: its GPUs, its settings and its Docker daemon."""
