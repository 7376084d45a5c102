"""Small models whose smoothed classifiers are known, and a way to tamper with a form."""

from dataclasses import replace

import torch
from torch import nn

from certens.engine.forms import table


class Threshold(nn.Module):
    """Class 1 where `value(x)` is positive, else class 0. A third class is masked out."""

    def __init__(self, value, masked=-1e9):
        super().__init__()
        self.value, self.masked = value, masked

    def forward(self, x):
        value = self.value(x)
        return torch.stack([torch.zeros_like(value), value, torch.full_like(value, self.masked)], 1)


def brightness():
    """On 1×4×4 images, class 1 where the mean is over ½. The ℓ2 radius is 4 |mean − ½|."""
    convolution = nn.Conv2d(1, 2, 4)
    convolution.weight.data = torch.stack([torch.zeros(1, 4, 4), torch.full((1, 4, 4), 0.25)])
    convolution.bias.data = torch.tensor([0.0, -2.0])
    return nn.Sequential(convolution, nn.Flatten())


def greys(*levels):
    return torch.tensor(levels).view(-1, 1, 1, 1).repeat(1, 1, 4, 4)


def rebuild(monkeypatch, name, build):
    """Give one form of the table another builder."""
    forms = [replace(form, build=build) if form.name == name else form for form in table.FORMS]
    monkeypatch.setattr(table, "FORMS", tuple(forms))


def tamper(monkeypatch, name, change):
    """Pass a form's scores through `change(scores, number of the call)`."""
    build = table.named(name).build

    def tampered(*arguments):
        call, calls = build(*arguments), iter(range(10**9))
        return lambda batch: change(call(batch), next(calls))

    rebuild(monkeypatch, name, tampered)
