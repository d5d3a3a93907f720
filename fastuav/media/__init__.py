"""Where images and videos come from, and where results go."""
