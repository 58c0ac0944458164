"""The baseline workflows. Each is loaded as source, so that it can be edited."""
