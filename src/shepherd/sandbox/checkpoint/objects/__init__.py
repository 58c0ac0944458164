"""One module for each kind of open file.

Each has `save`, which describes an open file or returns None if it is of another kind, and `create`, which opens one
like it in the helper. `descriptors` lists the modules.
"""
