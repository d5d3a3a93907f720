"""Training, validation and prediction."""
