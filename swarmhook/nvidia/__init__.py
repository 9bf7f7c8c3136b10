"""What NVIDIA's driver and tools say about GPUs, and the names of their models."""
