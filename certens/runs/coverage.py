"""Which inputs a run covers. A figure on any others than those that were asked for may be a selection."""

from collections.abc import Sequence
from dataclasses import dataclass

_SHOWN = 8


@dataclass(frozen=True)
class Coverage:
    done: set[int]
    requests: Sequence[range]

    @property
    def requested(self) -> set[int]:
        return set[int]().union(*self.requests)

    @property
    def missing(self) -> list[int]:
        return sorted(self.requested - self.done)

    @property
    def unrequested(self) -> list[int]:
        """Finished inputs whose request has been deleted."""
        return sorted(self.done - self.requested)

    @property
    def is_complete(self) -> bool:
        return bool(self.done) and self.done == self.requested

    def __str__(self) -> str:
        if self.is_complete:
            longest = {each.step: each for each in sorted(self.requests, key=len)}
            return f"It covers idx {' and '.join(_span(longest[step]) for step in sorted(longest))}."
        if unrequested := self.unrequested:
            return (
                f"It is incomplete: its {len(self.done):,} inputs are no whole request, "
                f"as none asks for idx {first_few(unrequested)}."
            )
        if not self.requests:
            return "It is incomplete: it has no inputs yet."
        return (
            f"It is incomplete: it has {len(self.done):,} of {len(self.requested):,} inputs, "
            f"with idx {first_few(self.missing)} unfinished."
        )


def first_few(indices: Sequence[int]) -> str:
    shown = ", ".join(map(str, indices[:_SHOWN]))
    return f"{shown} and {len(indices) - _SHOWN:,} more" if len(indices) > _SHOWN else shown


def _span(request: range) -> str:
    if len(request) == 1:
        return "0"
    return f"0 to {request[-1]}" + (f" in steps of {request.step}" if request.step > 1 else "")
