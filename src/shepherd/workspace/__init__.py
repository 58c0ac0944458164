"""Open branches, and the store, sandboxes and model clients that they share."""
