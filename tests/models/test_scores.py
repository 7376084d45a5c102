from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from certens.errors import InputError
from certens.models import Classifier, as_scores, check_scores

SCORES = torch.tensor([[1.0, 2, 3], [6, 5, 4]])
FORMS = {
    "attribute": lambda s: SimpleNamespace(logits=s, hidden=s + 1),
    "named tuple": lambda s: namedtuple("Output", "aux logits")(s + 1, s),
    "dict": lambda s: {"features": s + 1, "logits": s},
    "dict of one": lambda s: {"out": s, "loss": s.sum()},
    "tuple": lambda s: (s.sum(), s, s[:, :, None, None], None),
}


class Returns(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, x):
        return self.form(x)


def test_plain_scores_pass_through():
    assert as_scores(SCORES) is SCORES


@pytest.mark.parametrize("form", FORMS)
def test_scores_are_found_in_a_classifier_and_in_its_trace(form):
    model = Classifier(Returns(FORMS[form]), "none")
    assert torch.equal(model(SCORES), SCORES)
    assert torch.equal(torch.fx.symbolic_trace(model)(SCORES), SCORES)


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_one_logit_gives_the_probabilities_of_its_sigmoid(shape):
    logit = torch.tensor([-1.5, 0.3])
    torch.testing.assert_close(as_scores(logit.view(shape)).softmax(1)[:, 1], logit.sigmoid())


def test_finding_scores_reads_no_values():
    with FakeTensorMode():
        assert as_scores({"logits": torch.empty(5, 1)}).shape == (5, 2)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ((SCORES, SCORES), r"2 tensors.*0: \(2, 3\) and 1: \(2, 3\)"),
        ({"boxes": SCORES[None]}, "0 tensors"),
        ({"probability": SCORES[:, 0]}, "no logit"),
        (SCORES.argmax(1), "int64"),
        (SCORES[None], r"shape \(1, 2, 3\)"),
        (None, "NoneType"),
    ],
)
def test_an_ambiguous_output_is_refused(output, message):
    with pytest.raises(InputError, match=message):
        as_scores(output)


def test_a_probability_is_told_from_a_logit_that_happens_to_lie_near_one_half():
    layer, batch = nn.Linear(4, 1), torch.zeros(3, 4)
    nn.init.constant_(layer.weight, 0.01)
    nn.init.constant_(layer.bias, 0.5)
    check_scores(layer, batch)
    with pytest.raises(InputError, match="may be a probability"):
        check_scores(nn.Sequential(layer, nn.Sigmoid()), batch)
