"""From frames to boxes and scores."""
