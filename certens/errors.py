"""The one exception that means a mistake of the caller's, not of ours."""


class InputError(ValueError):
    """Bad settings, data, files or models. The message names the cause and the remedy in a line or two."""


def first_line(error: BaseException) -> str:
    """What another library's error says, for a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def counted(number: int, noun: str) -> str:
    """As in "1 input" and "2,000 inputs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
