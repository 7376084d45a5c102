"""Losses that train a model for its certificates, in any loop.

Each takes a model, a batch of clean images, their labels and σ, and returns the mean loss as a tensor:

    loss = losses.smoothadv(model, images, labels, sigma=0.25)

`sigma` is the noise's deviation in the units of the images. Under Gaussian noise it may be a tensor that
broadcasts to one image. Each image gets `copies` noisy copies, from `generator` or else from torch's own.

None of them waits for the device. Each runs the model once in the mode that it is in, and an attack before
that leaves its modes, statistics and gradients as they were.
"""

from certens.losses.definitions import consistency, gaussian, macer, smoothadv, smoothmix

__all__ = ["consistency", "gaussian", "macer", "smoothadv", "smoothmix"]
