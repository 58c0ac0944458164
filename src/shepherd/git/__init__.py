"""The user's own Git: its settings, the layouts of its repositories, and handing commits back to it."""
