"""What a person runs, as Python calls."""
