import copy
import itertools
import json
import os
import random
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from certens import InputError, Monitor

QUICK = {"sigma": 0.25, "radii": [0, 0.25], "size": 9, "budget": 2700}


def points(count=48):
    """Sorted by class, which is the sign of the first coordinate."""
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    x = x[x[:, 0].argsort()]
    return x, (x[:, 0] > 0).long()


def halfspace(sign=1.0):
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = sign * torch.tensor([[-1.0, 0, 0, 0], [1, 0, 0, 0]])
    return model


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))


class Jittered(Dataset):
    """An augmentation that draws from all three global generators."""

    x, y = points()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        jitter = torch.rand(4) + random.random() + np.random.rand()  # noqa: NPY002
        return self.x[index] + 0.01 * jitter, self.y[index]


class Stream(IterableDataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __iter__(self):
        return iter(self.pairs)


def fit(model, loader, watch, autocast=False):
    """Three epochs, with the monitor made first and called between forward and backward. All end state."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)  # noqa: NPY002
    monitor = Monitor(model, loader, **QUICK) if watch else dict
    optimizer, logs = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for _ in range(3):
        for step, (x, y) in enumerate(loader):
            with torch.autocast("cpu", enabled=autocast):
                loss = nn.functional.cross_entropy(model(x), y)
                if step == 1:
                    logs.append(monitor())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return {name: value.tolist() for name, value in model.state_dict().items()}, logs


def test_accuracy_is_the_share_beyond_each_distance_from_a_hyperplane():
    x = torch.zeros(8, 4)
    x[:, 0] = torch.tensor([0.15, -0.15, 0.42, -0.42, 2, -2, 2, 2])
    labels = torch.tensor([1, 0, 1, 0, 1, 0, 0, 0])  # the last two are wrong
    found = Monitor(halfspace(), (x, labels), sigma=0.25)()
    assert [found[f"certified/accuracy_at_{r}"] for r in (0, 0.25, 0.5)] == [6 / 8, 4 / 8, 2 / 8]
    assert 1.5 / 8 < found["certified/average_radius_lower_bound"] < x[:6, 0].abs().sum() / 8
    assert found["certified/inputs"] == 8
    assert {type(value) for value in found.values()} == {int, float}


def test_the_budget_caps_the_samples_that_the_model_sees():
    rows = []
    model = halfspace()
    model.register_forward_hook(lambda module, args, scores: rows.append(len(scores)))
    x = torch.full((20, 4), 0.25)  # exactly at the radius, so hard to decide
    found = Monitor(model, (x, torch.ones(20, dtype=int)), 0.25, radii=[0.25], size=20, budget=3010)()
    assert 1500 < found["certified/samples"] <= 3010
    assert 0 <= sum(rows) - found["certified/samples"] <= 8 * 13  # the probe and the audits


def test_a_budget_that_is_too_small_is_refused_with_the_smallest_that_works():
    data = torch.full((10, 4), 9.0), torch.ones(10, dtype=int)
    least = 10 * (32 + 301)  # Φ(2)^301 < 0.001 < Φ(2)^300
    with pytest.raises(InputError, match=f"{least:,}"):
        Monitor(halfspace(), data, 0.25, size=10, budget=least - 1)
    assert Monitor(halfspace(), data, 0.25, size=10, budget=least)()["certified/accuracy_at_0.5"] == 1


def test_the_defaults_adapt_to_a_large_radius_and_to_a_small_budget():
    data = torch.full((30, 4), 9.0), torch.ones(30, dtype=int)
    assert Monitor(halfspace(), data, 0.25, radii=[0.75], size=2)()["certified/accuracy_at_0.75"] == 1
    assert Monitor(halfspace(), data, 0.25, budget=5000)()["certified/accuracy_at_0.5"] == 1


def test_each_call_sees_the_current_weights_and_the_same_noise():
    model = halfspace()
    monitor = Monitor(model, points(), **QUICK)
    assert monitor() == monitor()
    assert monitor()["certified/accuracy_at_0"] > 0.7
    model.weight.data.neg_()
    assert monitor()["certified/accuracy_at_0"] == 0


def test_several_models_count_as_their_logits_ensemble():
    together = Monitor([halfspace(-1), halfspace(3)], points(), **QUICK)()
    assert together == Monitor(halfspace(), points(), **QUICK)()


FORMS = {
    "arrays": lambda x, y: (x.double().numpy(), y.tolist()),
    "mapping": lambda x, y: {"images": x, "labels": y},
    "data set": TensorDataset,
    "column of labels": lambda x, y: TensorDataset(x, y[:, None]),
    "list of batches": lambda x, y: list(DataLoader(TensorDataset(x, y), 5)),
    "shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), 7, shuffle=True, drop_last=True),
    "loader of dicts": lambda x, y: DataLoader(
        [{"image": a, "label": b} for a, b in zip(x, y, strict=True)], 5
    ),
    "unbatched loader": lambda x, y: DataLoader(TensorDataset(x, y), None),
    "sampler of batches": lambda x, y: DataLoader(
        TensorDataset(x, y), None, sampler=BatchSampler(SequentialSampler(x), 5, False)
    ),
    "rank 1 of 2": lambda x, y: DataLoader(
        TensorDataset(x, y), 5, sampler=DistributedSampler(TensorDataset(x, y), 2, 1)
    ),
    "stream": lambda x, y: Stream(zip(x, y, strict=True)),
    "loader of a stream": lambda x, y: DataLoader(Stream(zip(x, y, strict=True)), 5),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_class_sorted_data_gives_one_subset_with_both_classes(form):
    x, y = points()
    monitor = Monitor(halfspace(), FORMS[form](x, y), **QUICK)
    assert torch.equal(monitor.inputs, Monitor(halfspace(), (x, y), **QUICK).inputs)
    assert monitor.labels.tolist() == (monitor.inputs[:, 0] > 0).tolist()
    assert set(monitor.labels) == {0, 1}


def test_a_sampler_that_holds_the_validation_split_is_obeyed_and_not_advanced():
    x, y = points()
    sampler = SubsetRandomSampler(range(40, 48), torch.Generator().manual_seed(0))
    untouched = copy.deepcopy(sampler)
    monitor = Monitor(halfspace(), DataLoader(TensorDataset(x, y), 3, sampler=sampler), **QUICK)
    assert sorted(monitor.inputs.tolist()) == x[40:].tolist()
    assert list(sampler) == list(untouched)


def test_an_endless_stream_is_cut_short(monkeypatch):
    monkeypatch.setattr("certens.certification.subset._LONGEST_STREAM", 100)
    assert len(Monitor(halfspace(), itertools.repeat(points()), **QUICK).inputs) == 9


def test_random_augmentation_is_fixed_whatever_the_global_state():
    first = Monitor(halfspace(), Jittered(), **QUICK).inputs
    Jittered()[0]
    assert torch.equal(first, Monitor(halfspace(), Jittered(), **QUICK).inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": points()[0]}, "labels"),
        ({"data": TensorDataset(points()[0])}, "its label"),
        ({"data": []}, "empty"),
        ({"data": (points()[0], points()[1][:5])}, "integer label"),
        ({"data": (points()[0], points()[1] + 1)}, "classes are 0 to 1"),
        ({"data": [("a.png", 0)]}, "transform"),
        ({"data": [(torch.zeros(4), 0), (torch.zeros(5), 1)]}, "differ in shape"),
        ({"sigma": None}, "Give sigma"),
        ({"sigma": 0}, "positive"),
        ({"radii": []}, "one or more radii"),
        ({"radii": [-1]}, "one or more radii"),
        ({"radii": [50]}, "more than any sample"),
        ({"size": 0}, "size"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(InputError, match=message):
        Monitor(halfspace(), **{"data": points(), **QUICK, **change})()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("own_generator", [False, True])
def test_training_ends_with_identical_weights(autocast, own_generator):
    def run(watch):
        generator = torch.Generator().manual_seed(2) if own_generator else None
        return fit(network(), DataLoader(Jittered(), 12, shuffle=True, generator=generator), watch, autocast)

    (plain, _), (watched, logs) = run(False), run(True)
    assert watched == plain
    assert logs[-1]["certified/accuracy_at_0.25"] > logs[0]["certified/accuracy_at_0.25"]


def test_autocast_does_not_reach_the_certified_model():
    model, seen = halfspace(), set()
    model.register_forward_hook(lambda module, args, scores: seen.add(scores.dtype))
    with torch.autocast("cpu"):
        Monitor(model, points(), **QUICK)()
        assert torch.is_autocast_enabled("cpu")
    assert seen == {torch.float32}


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_never_compiled_again(in_place):
    class Convolutional(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Conv2d(4, 4, 1), network()

        def forward(self, x):
            return self.rest(self.first(x[:, :, None, None] if x.ndim == 2 else x).flatten(1))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    graphs, plain = [], Convolutional()
    model = copy.deepcopy(plain)
    if in_place:
        model.compile(backend=backend)
    else:
        model = torch.compile(model, backend=backend)
    x, y = points()
    loader = DataLoader(TensorDataset(x[:, :, None, None], y), 12, shuffle=True)
    weights, logs = fit(model, loader, watch=True)
    assert len(graphs) == 1
    assert logs == fit(copy.deepcopy(plain), loader, watch=True)[1]
    assert list(weights.values()) == list(fit(plain, loader, watch=False)[0].values())


def on_two_ranks(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    loader = DataLoader(Jittered(), 8, sampler=DistributedSampler(Jittered()))
    found = {"plain": fit(nn.parallel.DistributedDataParallel(network()), loader, watch=False)[0]}
    model = nn.parallel.DistributedDataParallel(network())
    found["watched"], _ = fit(model, loader, watch=True)
    model.module[1].running_mean += 3 * rank
    found["shared"] = Monitor(model, loader, **QUICK)()
    found["buffer"] = (model.module[1].running_mean - 3 * rank).tolist()
    with torch.inference_mode():
        found["one input"] = Monitor(model, loader, **QUICK | {"size": 1})()
    if rank == 0:
        found["alone"] = Monitor(model, Jittered(), **QUICK, distributed=False)()
        found["one input alone"] = Monitor(model, Jittered(), **QUICK | {"size": 1}, distributed=False)()
    found["shards"] = Monitor(halfspace(), [part[rank::2] for part in points()], **QUICK)()
    own_group = [distributed.new_group([each]) for each in range(2)][rank]
    own_model = nn.parallel.DistributedDataParallel(halfspace(1 - 2 * rank), process_group=own_group)
    found["own group"] = Monitor(own_model, points(), **QUICK)()

    broken = halfspace()
    broken.register_forward_hook(lambda module, args, scores: scores / (1 - rank))
    for name, each in (("broken", broken), ("different", halfspace(1 + rank))):
        with pytest.raises(InputError) as caught:
            Monitor(each, points(), **QUICK)()
        found[name] = str(caught.value)
    (folder / f"{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = socket.if_indextoname(1)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(Path(__file__).parents[2])}
    commands = ([sys.executable, __file__, str(rank), str(folder)] for rank in range(2))
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_processes_end_with_identical_weights(ranks):
    assert [found["watched"] for found in ranks] == [found["plain"] for found in ranks]


def test_ranks_get_the_totals_of_rank_0_alone_and_keep_their_own_buffers(ranks):
    assert ranks[0]["shared"] == ranks[1]["shared"] == ranks[0]["alone"]
    assert ranks[0]["alone"]["certified/accuracy_at_0"] > 0.5
    for found in ranks:
        assert found["buffer"] == pytest.approx(found["watched"]["module.1.running_mean"], abs=1e-5)


def test_a_rank_with_no_input_gets_the_totals(ranks):
    assert ranks[0]["one input"] == ranks[1]["one input"] == ranks[0]["one input alone"]


def test_ranks_with_different_data_use_the_subset_of_rank_0(ranks):
    alone = Monitor(halfspace(), [part[::2] for part in points()], **QUICK)()
    assert ranks[0]["shards"] == ranks[1]["shards"] == alone


def test_only_the_group_that_trains_a_model_shares_its_inputs(ranks):
    alone = [Monitor(halfspace(sign), points(), **QUICK)() for sign in (1, -1)]
    assert [found["own group"] for found in ranks] == alone


def test_an_error_on_one_rank_is_raised_on_all(ranks):
    assert all(
        "not finite" in found["broken"] and "different weights" in found["different"] for found in ranks
    )
    assert ranks[0]["broken"].startswith("On rank 1")


if __name__ == "__main__":
    on_two_ranks(int(sys.argv[1]), Path(sys.argv[2]))
