"""The portable backend: a plain directory for each scope, for hosts without overlays or user namespaces."""
