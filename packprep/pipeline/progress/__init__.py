"""How a build tells of its progress."""
