import torch

from certens.errors import InputError


def as_scores(output):
    if not isinstance(output, torch.Tensor):
        raise InputError(f"It returns a {type(output).__name__}.")
    return output


def split_denoiser(model):
    return None, model
