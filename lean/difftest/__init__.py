"""Runs random cases through the Lean model and through Shepherd, and compares everything that a user can see."""
