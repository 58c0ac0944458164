"""The sandbox built on kernel overlayfs and namespaces."""
