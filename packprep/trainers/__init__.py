"""What a trainer needs to take a packed dataset, a file for each trainer."""
