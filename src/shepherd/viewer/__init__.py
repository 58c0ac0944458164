"""The trace as a web page: served live, or written as one file."""
