"""Records to examples: which columns a file has, and what they mean."""
