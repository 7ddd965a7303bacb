"""Text to token ids: fast where that is proved identical, by the reference elsewhere."""
