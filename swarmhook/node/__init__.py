"""This node: its settings, its device table, and who holds each GPU."""
