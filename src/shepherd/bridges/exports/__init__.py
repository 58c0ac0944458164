"""A branch in the formats of other tools."""
