"""Links to other systems. Each module needs the extra of its name."""
