"""Rewards to advantages to loss."""
