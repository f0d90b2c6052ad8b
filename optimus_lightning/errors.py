"""The error that bad input raises."""


class OptimusError(ValueError):
    """A plan, model, batch or step that the strategy cannot run exactly. The message names the cause and the fix."""
