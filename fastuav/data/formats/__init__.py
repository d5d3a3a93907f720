"""Label formats. Each has `find`, which picks its labels out of a listing of folders, and `read`."""
