"""Records to samples: which columns a file has, and what they mean."""
