"""Commits and logs as text and HTML, for people and for models."""
