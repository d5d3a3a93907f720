"""Small-object detection in drone images."""
