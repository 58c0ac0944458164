"""Sandboxes: where commands run, and how their changes become trees."""
