"""Stack and Compose files: finding their GPU mistakes, and converting their GPU syntax."""
