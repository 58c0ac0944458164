"""Reading and writing the user's real directory, and its place in history."""
