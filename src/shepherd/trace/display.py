"""The hook through which the trace's values are shown in a notebook, by a layer that the trace does not import."""

from functools import singledispatch


@singledispatch
def to_html(value: object, *context: object) -> str | None:
    """The value as HTML. None, on which a notebook shows the `repr`, unless a renderer is registered for its type.

    `shepherd.presentation.notebook` registers the renderers.
    """
    return None
