"""Agents that were not written for Shepherd: programs in the sandbox, which call their models through a gateway."""
