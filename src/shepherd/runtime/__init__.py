"""Tasks, effects, scopes, replay and the agent loop."""
