"""Runs groups of rollouts, and reports how they went."""
