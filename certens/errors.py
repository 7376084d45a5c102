"""The one exception that means a mistake of the caller's, not of ours."""


class InputError(ValueError):
    """Bad settings, data, files or models. The message names the cause and the remedy in a line or two."""
