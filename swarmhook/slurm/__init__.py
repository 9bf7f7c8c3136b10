"""Slurm jobs and gres.conf."""
