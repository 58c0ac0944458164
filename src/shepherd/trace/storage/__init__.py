"""The SQLite file and what is kept in it, where it lies, and its upkeep."""
