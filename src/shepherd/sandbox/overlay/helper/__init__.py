"""The processes that own the namespaces.

They run under `python -I -S` and are forked once per sandbox, so they import little, and only from the
standard library. Nothing can be imported once the root has been switched.
"""
