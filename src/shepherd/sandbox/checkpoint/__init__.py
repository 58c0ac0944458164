"""Checkpoint and restore of a sandbox's processes, by ptrace and without root. It needs Linux 6.7 on x86-64.

This runs in the sandbox's helper, on the standard library alone. Start at `saver` and `restorer`. The other modules
each save and restore one kind of kernel state, and those in `objects` one kind of open file.
"""
