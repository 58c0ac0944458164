"""Saving what is whole from a damaged store."""
