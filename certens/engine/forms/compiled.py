"""The model as one graph of torch's compiler."""

from types import FunctionType

import torch
from torch import Tensor

from certens.engine.copies import private_copy
from certens.engine.forms.scoring import Call, Scoring, storage_dtype
from certens.engine.member import Member


def compiled(member: Member, precision: torch.dtype, example: Tensor) -> Call:
    from torch._inductor import config

    network = private_copy(member.network, member.device, storage_dtype(precision))
    layout = torch.channels_last if example.ndim == 4 else torch.contiguous_format
    scoring = Scoring(network, precision, member.classes, layout)

    def scores(batch: Tensor) -> Tensor:
        return scoring(batch)

    # The compiler gives up on a piece of code after eight models, so each gets a copy of this one.
    own = FunctionType(scores.__code__.replace(), scores.__globals__, closure=scores.__closure__)
    fast = torch.compile(own, fullgraph=True, dynamic=False)

    def call(batch: Tensor) -> Tensor:
        # The weights are our own copy, and never change.
        with torch.compiler.set_stance("default"), config.patch(freezing=True):
            return fast(batch)

    return call
