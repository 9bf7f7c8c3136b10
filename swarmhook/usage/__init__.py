"""GPU hours: counting them on a node, and adding them up."""
