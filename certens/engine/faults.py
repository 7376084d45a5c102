"""What is said of a form that does not compute its model."""

from dataclasses import dataclass


class Disagreement(Exception):
    """The message says how."""


@dataclass(frozen=True)
class Fault:
    """An audit found that this member's form does not compute the model. Nothing that it touched counts."""

    member: int
    form: str
    reason: str


class Caught(Exception):
    """Ends a pass whose samples must be replayed."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.reason)
        self.fault = fault
