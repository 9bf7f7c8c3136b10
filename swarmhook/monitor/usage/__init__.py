"""GPU hours: who reserved what for how long, and whether it did any work."""
