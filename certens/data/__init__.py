"""Labelled inputs, from arrays, folders, torchvision's data sets and the user's own."""

from certens.data.dataset import Dataset, to_float
from certens.data.sources import open_dataset

__all__ = ["Dataset", "open_dataset", "to_float"]
