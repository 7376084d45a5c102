"""`python two_ranks.py` plays its scenes in the current folder, each with two gloo processes on loopback.

They are forks with the variables that torchrun sets, so that torch is imported only once.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # an optimiser would import it in every fork
from torch import distributed, nn

from certens import losses
from certens.cli import main
from certens.training import learner, shapes, trainer

TINY = (
    "train --data data.npz --sigma 0.25 --architecture cifar_resnet8 --width 4 --epochs 3 --batch-size 16 "
    "--validation-size 4 --radii 0 --budget 300 --device cpu --loss smoothadv"
)


def launch(scene, work):
    """Like torchrun, it ends the second process when the first has died. Returns their exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def as_rank(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
        with (
            open(f"{scene}-{rank}.txt", "w", buffering=1, encoding="utf-8") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            sys.exit(work(rank))

    processes = [multiprocessing.get_context("fork").Process(target=as_rank, args=[rank]) for rank in (0, 1)]
    for process in processes:
        process.start()
    wait([process.sentinel for process in processes], 120)
    deadline = time.monotonic() + 20
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def train(flags):
    return main(f"{TINY} {flags}".split())


def killed_in_epoch_two(rank):
    steps, step = itertools.count(1), learner.Learner.step

    def step_or_die(*arguments):
        if next(steps) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(*arguments)

    learner.Learner.step = step_or_die
    return train("--out killed")


def unbroken(rank):
    seed = torch.load("killed/member-0.pth.tar")["certens_train"]["settings"]["seed"]
    steps, step = [], learner.Learner.step

    def watched_step(self, images, labels, generator, *rest):
        loss = step(self, images, labels, generator, *rest)
        weights = sum(weight.sum().item() for weight in self.model.parameters())
        steps.append(
            {"images": images.sum((1, 2, 3)).tolist(), "noise": generator.initial_seed(), "weights": weights}
        )
        return loss

    learner.Learner.step = watched_step
    status = train(f"--out unbroken --seed {seed}")
    Path(f"steps-{rank}.json").write_text(json.dumps(steps))
    return status


def diverged_on_rank_one(rank):
    augmented, steps = learner.augmented, itertools.count(1)
    learner.augmented = lambda *given: augmented(*given) * (torch.nan if rank and next(steps) == 5 else 1)
    return train("--out diverged")


def with_a_full_disk(rank):
    def refuse(*arguments, **keywords):
        raise OSError("No space left on device")

    trainer.save_checkpoint = refuse
    return train("--out full")


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


WRAPPERS = {
    "none": lambda model: model,
    "plain": nn.parallel.DistributedDataParallel,
    "static": lambda model: nn.parallel.DistributedDataParallel(model, static_graph=True),
    "unused": lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    "held": lambda model: Holder(nn.parallel.DistributedDataParallel(model)),
}


def in_a_loop_of_ones_own(rank):
    """Each rank's gradients in three steps, for every loss and wrapper."""
    distributed.init_process_group("gloo")
    found = {}
    for name, wrapper in itertools.product(losses.__all__, WRAPPERS):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, momentum=0), nn.Tanh(), nn.Linear(8, 3))
        wrapped, gradients = WRAPPERS[wrapper](model), []
        torch.manual_seed(1 + rank)
        for _ in range(3):
            model.zero_grad()
            getattr(losses, name)(wrapped, torch.rand(6, 4), torch.arange(6) % 3, 0.25).backward()
            gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        found[name, wrapper] = torch.stack(gradients)
    torch.save(found, f"gradients-{rank}.pt")
    distributed.destroy_process_group()


SCENES = {
    "killed": killed_in_epoch_two,
    "resumed": lambda rank: train("--out killed"),
    "unbroken": unbroken,
    "diverged": diverged_on_rank_one,
    "full": with_a_full_disk,
    "uneven": lambda rank: train("--out uneven --batch-size 15"),
    "unlike": lambda rank: train(f"--out unlike --epochs {2 + rank}"),
    "loop": in_a_loop_of_ones_own,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    shapes.save(Path("data.npz"), 52, seed=0)
    Path("codes.json").write_text(json.dumps({scene: launch(scene, work) for scene, work in SCENES.items()}))
