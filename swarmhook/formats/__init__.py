"""Text, YAML and CDI specs. Nothing here knows of this node."""
