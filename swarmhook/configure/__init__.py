"""`swarmhook configure`: plan the edits, validate them, write them, and have Docker take them up."""
