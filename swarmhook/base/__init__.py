"""What every other package needs. The create path imports it, so it is standard library only, and little of that."""
