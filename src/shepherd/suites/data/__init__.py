"""Data sets with a standard scoring and a baseline workflow."""
