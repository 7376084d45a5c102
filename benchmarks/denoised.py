"""Denoised smoothing: accuracy on noisy copies, and a certification's speed against the bare pipeline's."""

import argparse
import time

import torch

import certens
from benchmarks.timing import hardware, timed
from certens.data import open_dataset
from certens.models import at_sigma


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.denoised", description=__doc__)
    add = parser.add_argument
    add("part", choices=("accuracy", "speed"))
    add("checkpoint", help="a CIFAR-10 classifier that was trained without noise")
    add("--data", default="cifar10", help="default: %(default)s")
    add("--denoiser", default="hf:google/ddpm-cifar10-32", help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--n", type=int, default=150, help="the most samples for an image (default: %(default)s)")
    return parser.parse_args()


def accuracy(model, data, options):
    images, labels = torch.stack(list(data.images(range(400)))), torch.from_numpy(data.labels[:400])
    for sigma in (0.25, 0.5):
        (denoised,) = at_sigma([model], sigma)
        noisy = images + sigma * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        for name, call in (("without", denoised.classify), ("with", denoised)):
            answers = torch.cat([call(batch.to(options.device)).argmax(1).cpu() for batch in noisy.split(16)])
            print(f"σ = {sigma}, {name} the denoiser: {(answers == labels).sum()} of 400 right", flush=True)


def speed(model, data, options):
    """The bare pipeline is noise, the model and a count of votes, at the best of three batch sizes."""
    images, (bare,) = torch.stack(list(data.images(range(20)))), at_sigma([model], 0.25)
    image = images[0].to(options.device)

    def votes(rows):
        noisy = image + 0.25 * torch.randn(rows, *image.shape, device=options.device)
        return bare(noisy).argmax(1).bincount()

    sizes = (8, 16, 64) if options.device == "cpu" else (128, 512, 1024)
    votes(sizes[0])
    theirs = max(rows / timed(lambda rows=rows: votes(rows)) for rows in sizes * 2)

    start = time.perf_counter()
    result = certens.certify(
        bare, images, 0.25, n=options.n, n0=16, radii=[0.25], seed=0, device=options.device, progress=True
    )
    seconds = time.perf_counter() - start
    samples = int(result.samples.sum()) + 16 * len(images)
    print(f"bare pipeline: {theirs:.1f} samples a second")
    print(f"certens, with its checks: {samples / seconds:.1f} ({samples} samples, {seconds:.0f} s)")
    print(f"ratio: {samples / seconds / theirs:.2f}")


if __name__ == "__main__":
    options = parse()
    print(hardware(options.device))
    model = certens.load_model(options.checkpoint, denoiser=options.denoiser).to(options.device)
    with torch.no_grad():
        {"accuracy": accuracy, "speed": speed}[options.part](model, open_dataset(options.data), options)
