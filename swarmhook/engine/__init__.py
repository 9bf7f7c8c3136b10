"""Docker on this machine: its API, daemon.json and the flags that it starts with."""
