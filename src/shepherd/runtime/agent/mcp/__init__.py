"""The user's MCP servers as tools of the built-in agent."""
