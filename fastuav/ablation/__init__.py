"""Training and comparing the rows of the papers' ablations."""
