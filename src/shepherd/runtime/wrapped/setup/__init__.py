"""Bringing the user's own settings for an agent into the sandbox."""
