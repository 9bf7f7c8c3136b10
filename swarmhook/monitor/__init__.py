"""The optional process on each node that watches its GPUs."""
