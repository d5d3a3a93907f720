"""Data sets: reading them, and turning them into training batches."""
