"""The processes that run commands: they own the namespaces, or hold the confinement.

They run under `python -I -S`, one for each scope, so they import little, and only from the standard library.
Nothing can be imported once the root has been switched. `messages` describes their protocol.
"""
