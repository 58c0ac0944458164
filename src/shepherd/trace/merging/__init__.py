"""Comparing and merging trees, and finding the base for a merge."""
