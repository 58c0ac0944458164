"""The wire formats, each in both directions: for calling a provider, and for answering a wrapped agent."""
