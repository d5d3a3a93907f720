"""`Detector`, and the commands that are one file each."""
