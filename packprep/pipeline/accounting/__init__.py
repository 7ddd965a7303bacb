"""What went in, what became of it, and what the user must hear of that."""
