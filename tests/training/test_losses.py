"""The losses against their definitions, written out one image and one copy at a time."""

import copy
import math

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from certens import InputError, losses
from certens.losses.attack import adversary
from certens.models import CifarResNet

SIGMA, CLASSES = 0.25, 4
IMAGES = torch.rand(6, 2, 3, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64).round(
    decimals=1
)
ATTACKS = ["smoothadv", "smoothmix"]
each_loss = pytest.mark.parametrize("name", losses.__all__)


def network(norm=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm2d(5), nn.Dropout(0.1), nn.BatchNorm2d(5)] if norm else []
    model = nn.Sequential(nn.Conv2d(2, 5, 2), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(20, CLASSES))
    model[-1].weight.data *= 4
    return model.double()


LABELS = (network()(IMAGES).argmax(1) + torch.tensor([0, 0, 0, 0, 1, 2])) % CLASSES  # two are wrong


def seeded():
    return torch.Generator().manual_seed(1)


def split(x, u, width):
    """The middle of the piece of [0, 1] that holds x, between the cuts u + k·width."""
    cuts = [0, *(cut for k in range(20) if (cut := u + k * width) < 1), 1]
    k = max(k for k in range(len(cuts) - 1) if cuts[k] <= x)
    return (cuts[k] + cuts[k + 1]) / 2


def fixed_noise(noise, sigma, copies, generator):
    """For each image, the functions that make its noisy copies."""
    draw = torch.randn if noise == "gaussian" else torch.rand
    draws = draw(copies, *IMAGES.shape, generator=generator, dtype=torch.float64)
    half = math.sqrt(3) * sigma

    def apply(x, u):
        if noise in ("gaussian", "uniform"):
            return x + (sigma * u if noise == "gaussian" else half * (2 * u - 1))
        pairs = zip(x.flatten().tolist(), u.flatten().tolist(), strict=True)
        return x.new_tensor([split(value, 2 * half * own, 2 * half) for value, own in pairs]).view(x.shape)

    return [[lambda x, u=u: apply(x, u) for u in own] for own in draws.transpose(0, 1)]


def softmaxes(model, x, noises, beta=1):
    return [(beta * model(noisy(x)[None])[0]).softmax(0) for noisy in noises]


def mean(values):
    return sum(values) / len(values)


def attack(model, x, y, noises, steps, length, epsilon, clamp):
    point = x
    for _ in range(steps):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(-mean(softmaxes(model, point, noises))[y].log(), point)
        point = point + length * gradient / gradient.norm()
        if (point - x).norm() > epsilon:
            point = x + epsilon * (point - x) / (point - x).norm()
        if clamp:
            point = point.clamp(0, 1)
    return point.detach()


def slow_gaussian(model, x, y, noises, t):
    return mean([-each[y].log() for each in softmaxes(model, x, noises)])


def slow_consistency(model, x, y, noises, t, weight=10, entropy=0.5):
    each = softmaxes(model, x, noises)
    average = mean(each)
    divergence = mean([(average * (average / one).log()).sum() for one in each])
    return (
        slow_gaussian(model, x, y, noises, t)
        + weight * divergence
        - entropy * (average * average.log()).sum()
    )


def slow_smoothadv(model, x, y, noises, t, epsilon=2 * SIGMA, steps=2, clamp=True):
    worst = attack(model, x, y, noises, steps, 2 * epsilon / steps, epsilon, clamp)
    return slow_gaussian(model, worst, y, noises, t)


def slow_macer(model, x, y, noises, t, weight=12, margin=8, inverse_temperature=16):
    loss = -mean(softmaxes(model, x, noises))[y].log()
    top = mean(softmaxes(model, x, noises, inverse_temperature)).topk(2)
    if top.indices[0] != y:
        return loss
    first, second = math.sqrt(2) * (2 * top.values.clamp(1e-6, 1 - 1e-6) - 1).erfinv()
    return loss + weight * SIGMA / 2 * max(0, margin - first + second)


def slow_smoothmix(model, x, y, noises, t, weight=5, step_size=2 * SIGMA, steps=4, clamp=True):
    mixed = (1 - t) * x + t * attack(model, x, y, noises, steps, step_size, math.inf, clamp)
    target = (1 - t) * mean(softmaxes(model, x, noises)).detach() + t / CLASSES
    at_mix = mean([-(target * each.log()).sum() for each in softmaxes(model, mixed, noises)])
    return slow_gaussian(model, x, y, noises, t) + weight * at_mix


SLOW = {
    "gaussian": (slow_gaussian, 1),
    "consistency": (slow_consistency, 2),
    "smoothadv": (slow_smoothadv, 2),
    "macer": (slow_macer, 16),
    "smoothmix": (slow_smoothmix, 2),
}
BY_CHANNEL = torch.tensor([SIGMA, 3 * SIGMA], dtype=torch.float64).view(2, 1, 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in SLOW),
        *((name, {"sigma": BY_CHANNEL, "copies": 3}) for name in SLOW),
        *((name, {"noise": "uniform"}) for name in SLOW if name != "macer"),
        ("gaussian", {"noise": "split", "copies": 3}),
        ("gaussian", {"noise": "split-exact"}),
        ("consistency", {"noise": "split", "weight": 3, "entropy": 0.1}),
        ("smoothadv", {"epsilon": 1.5, "steps": 5, "copies": 1}),
        ("smoothadv", {"epsilon": 1.5, "steps": 1, "clamp": False}),
        ("smoothadv", {"epsilon": 0}),
        ("macer", {"weight": 4, "margin": 1.5, "inverse_temperature": 2, "copies": 5}),
        ("macer", {"margin": 20, "inverse_temperature": 300, "copies": 2}),
        ("smoothmix", {"weight": 1, "step_size": 0.2, "steps": 2, "clamp": False}),
    ],
)
def test_a_loss_is_its_definition_in_value_and_gradient(name, options):
    model, generator, own = network(), seeded(), dict(options)
    slow, usual_copies = SLOW[name]
    noise, sigma, copies = (
        own.pop("noise", "gaussian"),
        own.pop("sigma", SIGMA),
        own.pop("copies", usual_copies),
    )
    noises = fixed_noise(noise, sigma, copies, generator)
    shares = torch.rand(len(IMAGES), generator=generator, dtype=torch.float64) / 2
    expected = mean([slow(model, *each, **own) for each in zip(IMAGES, LABELS, noises, shares, strict=True)])
    found = getattr(losses, name)(model, IMAGES, LABELS, **{"sigma": SIGMA, **options}, generator=seeded())
    assert found.item() == pytest.approx(expected.item(), rel=1e-9)
    gradients = (torch.autograd.grad(each, list(model.parameters())) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-9)


def test_the_attack_on_a_linear_model_goes_straight_to_the_edge_of_its_ball_even_in_float16():
    """The margin is so wide that the gradient of −log F̄_y itself would round to zero."""
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.tensor([[0.0, 0], [3, 4]]), "bias": torch.tensor([0.0, 40])})
    x, y = torch.full((1, 2), 0.5), torch.tensor([1])
    with torch.autocast("cpu", torch.float16):
        found = adversary(model, x, y, torch.zeros(1, 1, 2), steps=3, step_size=0.2, epsilon=0.5, clamp=True)
    torch.testing.assert_close(found, torch.tensor([[0.2, 0.1]]))


def test_clamping_never_carries_an_input_from_outside_the_unit_box_beyond_epsilon():
    x = 10 * IMAGES - 5
    found = adversary(network(), x, LABELS, 0 * x[None], steps=2, step_size=0.1, epsilon=0.1, clamp=True)
    assert 0 < (found - x).flatten(1).norm(dim=1).max() <= 0.1 + 1e-12


@each_loss
@pytest.mark.parametrize("scale", [0, 1e4])
def test_flat_and_saturated_scores_give_finite_gradients(name, scale):
    model = network().float()
    model[-1].weight.data *= scale
    loss = getattr(losses, name)(model, IMAGES.float(), LABELS, SIGMA)
    loss.backward()
    assert loss.isfinite() and all(weight.grad.isfinite().all() for weight in model.parameters())


@each_loss
def test_modes_and_gradients_stay_and_the_statistics_take_one_step(name):
    model, images, seen = network(norm=True), IMAGES.clone(), []
    model[3].eval()  # frozen by its user
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    twin, modes = copy.deepcopy(model), [layer.training for layer in model.modules()]
    model.register_forward_pre_hook(lambda _, batch: seen.append((model[1].training, batch[0].detach())))
    getattr(losses, name)(model, images, LABELS, SIGMA)
    assert [layer.training for layer in model.modules()] == modes
    steps = {"smoothadv": 2, "smoothmix": 4}.get(name, 0)
    assert [training for training, _ in seen] == [False] * steps + [True]
    twin(seen[-1][1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert model[0].weight.grad.eq(1).all() and model[-1].weight.grad is None
    assert not model[0].bias.requires_grad and torch.equal(images, IMAGES)


@pytest.mark.parametrize("name", ATTACKS)
def test_modes_come_back_after_an_exception(name):
    model = network(norm=True)
    model.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        getattr(losses, name)(model, IMAGES, LABELS, SIGMA)
    assert all(layer.training for layer in model.modules())


@each_loss
def test_a_generator_spares_the_global_one_and_a_validation_loop_gets_the_same_value(name):
    model, loss = network(), getattr(losses, name)
    state = torch.get_rng_state()
    expected = loss(model, IMAGES, LABELS, SIGMA, generator=seeded()).item()
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert loss(model, IMAGES.clone(), LABELS.int(), SIGMA, generator=seeded()).item() == expected
    assert torch.equal(state, torch.get_rng_state())


@each_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_reaches_the_model_and_changes_little(name, dtype):
    def run(enabled):
        model, seen = network().float(), set()
        model.register_forward_hook(lambda module, batch, scores: seen.add(scores.dtype))
        with torch.autocast("cpu", dtype, enabled=enabled):
            loss = getattr(losses, name)(model, IMAGES.float(), LABELS, SIGMA, generator=seeded())
        loss.backward()
        return loss, torch.cat([weight.grad.flatten() for weight in model.parameters()]), seen

    (plain, expected, _), (loss, gradient, seen) = run(False), run(True)
    assert seen == {dtype} and loss.dtype == torch.float32
    assert loss.item() == pytest.approx(plain.item(), rel=0.02)
    assert torch.cosine_similarity(gradient, expected, 0) > 0.99


@each_loss
def test_no_loss_reads_a_value_from_the_device(name):
    """A fake tensor has no values, so whatever would wait for one raises."""
    with FakeTensorMode():
        model = CifarResNet(8, CLASSES, width=2)
        loss = getattr(losses, name)(model, torch.rand(4, 3, 8, 8), torch.arange(4), SIGMA, copies=2)
        loss.backward()
    assert loss.shape == () and model.fc.weight.grad.shape == model.fc.weight.shape


def test_split_noise_checks_its_range_without_reading_from_a_gpu():
    images, labels = IMAGES.to("meta"), LABELS.to("meta")
    assert losses.gaussian(network().to("meta"), images, labels, SIGMA, noise="split").is_meta


@each_loss
def test_every_tensor_is_made_on_the_device_of_the_images(name):
    images, labels = IMAGES.to("meta"), LABELS.to("meta")
    assert getattr(losses, name)(network().to("meta"), images, labels, BY_CHANNEL).is_meta


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gaussian", {"model": torch.tanh}, "nn.Module"),
        ("gaussian", {"images": IMAGES.byte()}, "255"),
        ("gaussian", {"labels": LABELS[:3]}, "6 integer labels"),
        ("gaussian", {"labels": LABELS.float()}, "6 integer labels"),
        ("gaussian", {"labels": LABELS.to("meta")}, "Move them"),
        *((name, {"labels": LABELS + CLASSES}, "classes, 0 to 3") for name in SLOW),
        ("gaussian", {"sigma": 0}, "positive"),
        ("gaussian", {"sigma": None}, "positive"),
        ("gaussian", {"sigma": -BY_CHANNEL}, "positive"),
        ("gaussian", {"sigma": torch.ones(6, 1, 1, 1)}, "no batch dimension"),
        ("gaussian", {"sigma": BY_CHANNEL, "noise": "uniform"}, "Only Gaussian"),
        ("gaussian", {"noise": "pink"}, "Unknown noise"),
        ("gaussian", {"copies": 0}, "copies"),
        ("consistency", {"copies": 1}, "2 or more"),
        ("consistency", {"weight": math.nan}, "weight"),
        ("smoothadv", {"noise": "split"}, "has none"),
        ("smoothadv", {"epsilon": -1}, "epsilon"),
        ("smoothadv", {"steps": 0}, "steps"),
        ("smoothmix", {"noise": "split-exact"}, "has none"),
        ("macer", {"noise": "uniform"}, "radius of Gaussian"),
        ("gaussian", {"noise": "split", "images": 4 * IMAGES - 2}, "Normalise inside the model"),
        ("consistency", {"labels": torch.full((6,), -100)}, "none of the model's classes"),
        ("gaussian", {"images": IMAGES[:0], "labels": LABELS[:0]}, "empty"),
    ],
)
def test_mistakes_are_named(name, change, message):
    with pytest.raises(InputError, match=message):
        getattr(losses, name)(
            **{"model": network(), "images": IMAGES, "labels": LABELS, "sigma": SIGMA} | change
        )
