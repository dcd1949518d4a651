"""The run, its steps and its policies."""
