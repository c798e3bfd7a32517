"""Files: telling their format, a reader for each, and the writers."""
