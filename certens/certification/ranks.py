"""The processes of a distributed training, and what they tell each other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn

from certens.errors import InputError

T = TypeVar("T")


def training_group(model: nn.Module) -> Any:
    """The process group of the model's DDP wrapper; None if it has none."""
    wrappers = (each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel))
    return next((wrapper.process_group for wrapper in wrappers), None)


@dataclass(frozen=True)
class Ranks:
    """Every method must be called by all ranks. The default is one process on its own."""

    rank: int = 0
    count: int = 1
    group: Any = None
    gpu: int = -1  # NCCL sends objects through the current GPU, which must be this rank's own

    @staticmethod
    def of(group: Any, device: torch.device) -> "Ranks":
        """The processes of a group or, with None, all of them."""
        if not (distributed.is_available() and distributed.is_initialized()):
            return Ranks()
        gpu = device.index if device.type == "cuda" else -1
        return Ranks(distributed.get_rank(group), distributed.get_world_size(group), group, gpu)

    def from_first(self, value: T) -> T:
        if self.count == 1:
            return value
        box = [value]
        with torch.cuda.device(self.gpu):
            distributed.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def gathered(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one raises then all do, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._gather((None, (isinstance(error, InputError | OSError), str(error))))
            raise
        outcomes = self._gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise (InputError if failure[0] else RuntimeError)(f"On rank {rank}: {failure[1]}")
        return [result for result, _ in outcomes]

    def each(self, work: Callable[[], T]) -> T:
        """This rank's own result. If one raises then all do."""
        results: list[T] = []
        self.gathered(lambda: results.append(work()))
        return results[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Only rank 0 works, and all get its result or its error."""
        return cast(T, self.from_first(self.each(lambda: None if self.rank else work())))

    def mean(self, values: Tensor) -> Tensor:
        if self.count == 1:
            return values
        shares = values / self.count
        distributed.all_reduce(shares, group=self.group)
        return shares

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.count > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, group=self.group, group_src=0)

    @contextmanager
    def one_model(self, members: Sequence[nn.Module]) -> Iterator[None]:
        """Give the models rank 0's buffers for a while, as DDP does before a forward pass.

        Each rank's batch norms have seen a last batch of their own. Their tensors are set aside, unwritten.
        """
        if self.count == 1:
            yield
            return
        whole = nn.ModuleList(members)
        buffers = {name: buffer.detach().cpu() for name, buffer in whole.named_buffers()}
        heads = [weight.detach().flatten()[:16].float().cpu() for weight in whole.parameters()]
        sample = torch.cat([torch.zeros(0), *heads])
        first_buffers, first_sample = self.from_first((buffers, sample))
        if sample.shape != first_sample.shape or not sample.allclose(first_sample, 1e-3, 1e-4, True):
            raise InputError(
                "The ranks have different weights, so they cannot share the work. Give distributed=False."
            )
        with ExitStack() as stack:
            for name, own in list(whole.named_buffers()):
                path, _, key = name.rpartition(".")
                held = whole.get_submodule(path)._buffers
                stack.callback(held.__setitem__, key, own)
                held[key] = first_buffers.get(name, own).to(own.device)
            yield

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.count
        with torch.cuda.device(self.gpu):
            distributed.all_gather_object(values, value, self.group)
        return values


ALONE = Ranks()
