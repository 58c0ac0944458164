"""The model protocol and its providers."""
