"""Labelled images, from arrays, CIFAR-10, ImageNet and folders."""

from certens.data.dataset import Dataset, to_float
from certens.data.sources import open_dataset

__all__ = ["Dataset", "open_dataset", "to_float"]
