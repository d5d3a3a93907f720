"""Runs: the epochs, the step and what they leave."""
