"""The cluster as a manager sees it."""
