"""An epoch of `certens train` with plain noise, and one with `losses.gaussian`, beside hand-written loops.

    python -m benchmarks.training IMAGES.npz [--architecture cifar_resnet20] [--rounds 15]

All run on one CPU thread, and take turns. The clock is the process's CPU time, so other work counts little.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch
from torch.nn import functional

from benchmarks.timing import hardware
from certens import losses
from certens.training.batches import Batches
from certens.training.learner import Learner
from certens.training.plan import TrainingPlan
from certens.training.settings import TrainSettings

SIGMA = 0.25


def by_hand(model, images, labels):
    return functional.cross_entropy(model(images + SIGMA * torch.randn_like(images)), labels)


def by_certens(model, images, labels):
    return losses.gaussian(model, images, labels, SIGMA)


def own_loop(model, images, labels, size, loss_of, layout):
    """It has its images in memory as floats, and does not augment them."""
    model, images = model.to(memory_format=layout), images.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=5e-4)

    def epoch():
        for rows in torch.randperm(len(images)).split(size):
            optimizer.zero_grad()
            loss_of(model, images[rows], labels[rows]).backward()
            optimizer.step()

    return epoch


def contenders(options):
    device, size = torch.device("cpu"), options.batch_size
    asked = TrainSettings(
        data=options.data, out="unused", sigma=SIGMA, architecture=options.architecture, learning_rate=0.01
    )
    plan = TrainingPlan.of(asked, device, seed=0)
    data = replace(plan.data, training=plan.data.training[: options.steps * size])
    images = torch.stack(list(data.dataset.images(data.training))).float()
    labels = torch.from_numpy(data.dataset.labels[data.training])

    def loop(loss_of, layout):
        return own_loop(plan.model(0), images, labels, size, loss_of, layout)

    def ours(augment):
        learner = Learner(plan.model(0), replace(plan.settings, augment=augment), 0, device)
        batches = Batches(data, size, learner.model, device)
        return lambda: learner.train(batches, 10, lambda: None)

    return {
        "by hand": loop(by_hand, torch.contiguous_format),
        "the same with `losses.gaussian`": loop(by_certens, torch.contiguous_format),
        "by hand, in channels last": loop(by_hand, torch.channels_last),
        "the same with `losses.gaussian` ": loop(by_certens, torch.channels_last),
        "`certens train --augment none`": ours("none"),
        "`certens train`, which crops and flips": ours("crop-flip"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="labelled images, as for certens train")
    parser.add_argument("--architecture", default="cifar_resnet20")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3, help="in one turn")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    epochs = contenders(options)
    names, seconds = list(epochs), {name: [] for name in epochs}
    for turn in range(options.rounds + 1):  # the first round warms up
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start = time.process_time()
            epochs[name]()
            if turn:
                seconds[name].append((time.process_time() - start) / options.steps)

    print(f"{hardware('cpu')}\n\n| loop | ms a step | median ratio to the first (quartiles) |\n|---|--:|--:|")
    for name, own in seconds.items():
        low, middle, high = statistics.quantiles(a / b for a, b in zip(own, seconds[names[0]], strict=True))
        print(
            f"| {name.strip()} | {1e3 * statistics.median(own):.0f} | {middle:.2f} ({low:.2f}–{high:.2f}) |"
        )


if __name__ == "__main__":
    main()
