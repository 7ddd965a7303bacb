"""The commands, and what is shown to people."""
