"""The built-in agent loop, which drives a task that has only a docstring."""
