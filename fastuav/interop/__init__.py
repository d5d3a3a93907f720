"""Working with models and files that other libraries made."""
