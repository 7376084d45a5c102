import csv
import functools
import itertools
import random
import secrets
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import certens
from certens import losses
from certens.certification.standing import Standing
from certens.cli import demo, main
from certens.models import CifarResNet, Classifier, fingerprint, read_checkpoint, save_checkpoint
from certens.training import batches, learner, networks, shapes, trainer
from certens.training.settings import TrainSettings

TINY = {
    "sigma": 0.25,
    "architecture": "cifar_resnet8",
    "width": 4,
    "epochs": 2,
    "batch_size": 16,
    "validation_size": 4,
    "radii": 0,
    "budget": 300,
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    shapes.save(Path("data.npz"), 52, seed=0)


def train(**changes):
    given = {"data": "data.npz", "out": "out", **TINY, **changes}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None)
    return main(["train", *flags])


def weights(folder="out", member=0, kind="member"):
    return fingerprint(certens.load_model(f"{folder}/{kind}-{member}.pth.tar"))


def files(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def curve(folder="out"):
    return list(csv.DictReader(Path(folder, "curve.csv").read_text().splitlines()))


def write_folder(root, count, side=12):
    for index, (image, label) in enumerate(zip(*shapes.draw(count, seed=0), strict=True)):
        Path(root, shapes.SHAPES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((side, side)).save(Path(root, shapes.SHAPES[label], f"{index}.png"))


def test_certified_accuracy_rises_far_above_chance_and_certify_needs_no_sigma(capsys):
    shapes.save(Path("more.npz"), 1040, seed=1)
    changes = {"validation_size": 40, "budget": 6000, "epochs": 4, "width": 8, "batch_size": 32}
    assert train(data="more.npz", sigma=0.12, seed=0, **changes) == 0
    accuracy = [float(row["accuracy_at_0"]) for row in curve()]
    assert accuracy[-1] > max(accuracy[0], 0.7)
    assert capsys.readouterr().out.splitlines()[-1].endswith(f"{accuracy[-1]:.1%}")
    certify = "certify out/member-0.pth.tar --data data.npz --n 100 --limit 2 --order 0 --out run"
    assert main(certify.split()) == 0
    assert "| 0.12 | member0 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stop", "changes"),
    [(1, {"consistency": 5}), (2, {}), (3, {"precision": "float16"}), (1, {"loss": "smoothmix", "steps": 1})],
)
def test_a_stopped_training_resumes_to_the_weights_of_an_unbroken_one(stop, changes, monkeypatch):
    saves, save = itertools.count(1), trainer.save_checkpoint

    def save_and_stop(*arguments, **keywords):
        save(*arguments, **keywords)
        if next(saves) == stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "save_checkpoint", save_and_stop)
    assert train(members=2, **changes) == 130
    assert train(members=2, **changes) == 0
    seed = read_checkpoint("out/member-0.pth.tar")["certens_train"]["settings"]["seed"]
    assert train(members=2, out="unbroken", seed=seed, **changes) == 0
    assert weights("out", 0) == weights("unbroken", 0) != weights("out", 1) == weights("unbroken", 1)
    assert curve() == curve("unbroken")
    assert all(weights("out", j, "best") == weights("unbroken", j, "best") for j in (0, 1))
    assert [row["member"] + row["epoch"] for row in curve()] == ["01", "02", "11", "12"]


def test_a_finished_training_is_kept_and_changed_settings_are_refused(capsys):
    state = torch.get_rng_state()
    train(seed=0)
    assert torch.equal(state, torch.get_rng_state())
    before = files()
    Path("data.npz").rename("moved.npz")
    shapes.save(Path("data.npz"), 52, seed=1)
    assert train(data="moved.npz") == 0
    for name, value in {"data": "data.npz", "sigma": 0.5, "epochs": 3, "seed": 1, "consistency": 1}.items():
        capsys.readouterr()
        assert train(**{"data": "moved.npz", name: value}) == 2
        assert name in capsys.readouterr().err
    assert files() == before


def test_every_setting_but_the_folder_is_stored_and_an_unknown_one_is_refused(capsys):
    train(epochs=1)
    content = read_checkpoint("out/member-0.pth.tar")
    settings = content["certens_train"]["settings"]
    assert settings.keys() == {field.name for field in fields(TrainSettings)} - {"out"}
    settings["colour"] = "pink"
    torch.save(content, "out/member-0.pth.tar")
    assert train(epochs=1) == 2 and "colour" in capsys.readouterr().err


def test_a_training_of_format_one_goes_on(capsys):
    """certens 0.2.0 wrote the fixture, and was stopped after the first of its two epochs."""
    shutil.copytree(Path(__file__).parents[1] / "runs/fixtures/format1-training", "out")
    (first,) = read_checkpoint("out/member-0.pth.tar")["certens_train"]["curve"]
    assert train(width=2) == 2 and "width=1 and not 2" in capsys.readouterr().err
    assert train(width=1) == 0
    assert [row["epoch"] for row in curve()] == ["1", "2"] and float(curve()[0]["loss"]) == first["loss"]
    assert [row["best_call"] for row in curve()] == ["", "2"] and weights(kind="best") == weights()


@pytest.mark.parametrize("consistency", [0.0, 5.0])
def test_a_training_of_format_two_goes_on_under_its_own_flags(consistency, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Folder, "keep_if_best", Mock(side_effect=KeyboardInterrupt))
        assert train(consistency=consistency, seed=0) == 130
    content = read_checkpoint("out/member-0.pth.tar")
    record = content["certens_train"]
    known = (
        "data sigma members architecture width epochs batch_size learning_rate weight_decay augment normalize"
    )
    known += " seed classes validation validation_size radii budget device precision"
    settings = {name: record["settings"][name] for name in known.split()} | {
        "consistency": consistency,
        "entropy": 0.5,
    }
    rows = [dict(itertools.islice(row.items(), 7)) for row in record["curve"]]
    content["certens_train"] = {"format": 2, "member": 0, "settings": settings, "classes": 4, "curve": rows}
    torch.save(content, "out/member-0.pth.tar")
    assert train(loss="smoothadv") == 2
    assert (
        train(consistency=consistency or None) == train(consistency=consistency, seed=0, out="unbroken") == 0
    )
    assert weights() == weights("unbroken")


@pytest.mark.parametrize(
    ("flags", "name", "keywords"),
    [
        ({"consistency": 0, "entropy": 0.3}, "gaussian", {"copies": 1}),
        ({"consistency": 3, "entropy": 0.3}, "consistency", {"weight": [3] * 6, "entropy": 0.3, "copies": 2}),
        (
            {"loss": "smoothadv", "warm_up": 1},
            "smoothadv",
            {"epsilon": [1 / 12, 3 / 12, 5 / 12, 0.5, 0.5, 0.5], "steps": 2, "copies": 2},
        ),
        (
            {"loss": "macer", "copies": 2, "margin": 4, "inverse_temperature": 3},
            "macer",
            {"weight": [10, 12, 12, 12, 12, 12], "copies": 2, "margin": 4, "inverse_temperature": 3},
        ),
        (
            {"loss": "smoothmix", "loss_weight": 2, "steps": 1, "step_size": 0.3, "warm_up": 0},
            "smoothmix",
            {"weight": [2] * 6, "steps": 1, "step_size": 0.3, "copies": 2},
        ),
    ],
)
def test_the_flags_reach_the_function_of_certens_losses_and_warm_up(flags, name, keywords, monkeypatch):
    calls, function = [], getattr(losses, name)

    @functools.wraps(function)
    def watched(*batch, generator, **given):
        calls.append(given)
        return function(*batch, generator=generator, **given)

    monkeypatch.setattr(losses, name, watched)
    assert train(seed=0, **flags) == 0
    for step, given in enumerate(calls[-6:]):
        own = {key: value[step] if isinstance(value, list) else value for key, value in keywords.items()}
        assert given == pytest.approx({"sigma": 0.25, "noise": "gaussian", **own})


@pytest.mark.parametrize("noise", ["uniform", "split", "split-exact"])
def test_the_noise_is_that_of_the_training_the_monitor_and_the_checkpoint(noise, monkeypatch):
    seen, forward = {True: [], False: []}, Classifier.forward
    monkeypatch.setattr(
        Classifier, "forward", lambda self, x: seen[self.training].append(x) or forward(self, x)
    )
    assert train(noise=noise, sigma=0.1, radii=None, budget=800, epochs=1) == 0
    assert certens.load_model("out/member-0.pth.tar").noise == noise
    assert [name for name in curve()[0] if "accuracy" in name] == [f"accuracy_at_{r}" for r in (0, 0.05, 0.1)]
    for images in (torch.cat(seen[True]), seen[False][-1]):
        assert images.min() >= (-0.1 * 3**0.5 if noise == "uniform" else 0) - 1e-6
    assert (torch.cat(seen[True]).min() < 0) == (noise == "uniform")


def test_the_curve_follows_any_threat_and_picks_the_best_by_any_column(capsys):
    assert train(radii="l1=0.1", tolerance="l1=0.1", best_by="l1_average_radius_lower_bound", budget=800) == 0
    assert "l1=0.1" in capsys.readouterr().out
    assert all(row["score"] == row["l1_average_radius_lower_bound"] for row in curve())
    assert train(radii="l1=0.10", tolerance="l1=.1", best_by="l1_average_radius_lower_bound", budget=800) == 0


def test_the_best_monitored_epoch_is_kept_beside_the_last(monkeypatch):
    scores, enter, seen, save = iter([0.25, 0.75, 0.5, 0.75]), Standing.enter, [], trainer.save_checkpoint

    def save_and_stop_after_the_best(path, model, **keywords):
        save(path, model, **keywords)
        seen.append(fingerprint(model))
        if keywords["epoch"] == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Standing, "enter", lambda self, own: enter(self, np.full_like(own, next(scores))))
    monkeypatch.setattr(trainer, "save_checkpoint", save_and_stop_after_the_best)
    assert train(epochs=4) == 130 and train(epochs=4) == 0
    assert (weights(kind="best"), weights()) == (seen[1], seen[3]) and len(set(seen)) == 4
    assert [(row["best_call"], float(row["gain"])) for row in curve()] == [
        ("1", 0),
        ("2", 0.5),
        ("2", -0.25),
        ("2", 0),
    ]
    assert [path.name for path in Path("out").glob("member-*.pth.tar")] == ["member-0.pth.tar"]


@pytest.mark.parametrize("classes", [4, 10])
def test_members_start_from_their_checkpoints_with_a_new_last_layer_if_need_be(classes, capsys):
    starts = [
        Classifier(CifarResNet(8, classes, 4, shortcut), "half") for shortcut in ("padding", "projection")
    ]
    for j, start in enumerate(starts):
        save_checkpoint(f"{j}.pt", start, sigma=None, epoch=0)
    Path("init.yaml").write_text("init: [0.pt, 1.pt]")
    changes = {"config": "init.yaml", "architecture": None, "width": None, "members": 2, "epochs": 1}
    assert train(learning_rate=1e-9, **changes) == 0
    assert ("last layer is new" in capsys.readouterr().err) == (classes == 10)
    for j, start in enumerate(starts):
        model = certens.load_model(f"out/member-{j}.pth.tar")
        assert (model.normalization.name, model.network.fc.out_features) == ("half", 4)
        for name, weight in start.named_parameters():
            assert (classes == 10 and ".fc." in name) or model.get_parameter(name).allclose(weight, atol=1e-6)
    Path("init.yaml").write_text("init: [1.pt, 0.pt]")
    assert train(learning_rate=1e-9, **changes) == 2 and "other init" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "millions"),
    # The sizes for ten classes in kuangliu/pytorch-cifar, and in Zagoruyko and Komodakis 2016.
    [
        ("resnet18_3x3", 11.2),
        ("resnet50_3x3", 23.5),
        ("preact_resnet18", 11.2),
        ("wrn-28-10", 36.5),
        ("wrn-40-4", 8.9),
    ],
)
def test_the_other_families_have_their_usual_sizes(architecture, millions):
    with torch.device("meta"):
        network = networks.new_network(architecture, None, 3, 10)
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("architecture", ["wrn-10-1", "resnet18_3x3"])
def test_a_network_whose_weights_do_not_show_its_layout_loads_as_it_was_trained(architecture, monkeypatch):
    shapes.save(Path("few.npz"), 4, seed=0)
    saved, save = [], trainer.save_checkpoint
    monkeypatch.setattr(
        trainer, "save_checkpoint", lambda *given, **rest: saved.append(given[1]) or save(*given, **rest)
    )
    assert (
        train(data="few.npz", architecture=architecture, width=None, epochs=1, validation_size=1, budget=42)
        == 0
    )
    model, images = certens.load_model("out/best-0.pth.tar"), torch.rand(2, 3, 12, 12)
    torch.testing.assert_close(model(images), saved[0].eval()(images))
    assert any(note.startswith("Layout") and "recorded" in note for note in model.notes)


@pytest.mark.parametrize("name", ["member-0.pth.tar", "member-1.pth.tar", "best-1.pth.tar", "curve.csv"])
@pytest.mark.parametrize("write", [lambda path: torch.save({"epoch": 1}, path), Path.touch])
def test_a_foreign_file_is_never_overwritten(name, write):
    Path("out").mkdir()
    write(Path("out", name))
    before = files()
    assert train(members=2) == 2
    assert files() == before


def test_held_out_images_are_never_trained_on():
    data = batches.training_data(TrainSettings(data="data.npz", out="out", sigma=0.25))
    epoch = batches.Batches(data, 23, torch.nn.Identity(), torch.device("cpu"))
    seen = [*epoch.shuffled(np.random.default_rng(0)), data.validation]
    pairs = [(x.tolist(), int(y)) for images, labels in seen for x, y in zip(images, labels, strict=True)]
    everything = zip(data.dataset.images(range(52)), data.dataset.labels, strict=True)
    assert len(data.validation[0]) == 6
    assert sorted(pairs) == sorted((x.tolist(), y) for x, y in everything)


def test_a_folder_too_large_to_keep_trains_to_the_same_weights(monkeypatch):
    write_folder("images", 36)
    assert train(data="images", validation="data.npz", seed=0) == 0
    monkeypatch.setattr(batches, "_KEPT_BYTES", 0)
    assert train(data="images", validation="data.npz", seed=0, out="streamed") == 0
    assert weights() == weights("streamed")


def test_a_class_list_decides_the_number_of_classes():
    write_folder("images", 8)
    Path("images/classes.txt").write_text("\n".join([*shapes.SHAPES, "star"]))
    assert train(data="images", epochs=1) == 0
    assert certens.load_model("out/member-0.pth.tar").network.fc.out_features == 5


def test_a_torchvision_resnet_loads_again_with_its_normalisation():
    shapes.save(Path("few.npz"), 8, seed=0)
    assert (
        train(data="few.npz", architecture="resnet18", width=None, epochs=1, validation_size=1, budget=42)
        == 0
    )
    model = certens.load_model("out/member-0.pth.tar")
    assert (model.architecture, model.normalization.name, model.sigma) == ("resnet18", "imagenet", 0.25)


def test_grey_images_train_from_a_config_file():
    images, labels = shapes.draw(20, seed=0)
    np.savez("grey.npz", images=images[..., 0], labels=labels)
    Path("train.yaml").write_text("data: grey.npz\nsigma: 0.5\nepochs: 9\naugment: crop\n")
    assert train(config="train.yaml", data=None, sigma=None, epochs=1) == 0
    assert (certens.load_model("out/member-0.pth.tar").sigma, len(curve())) == (0.5, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma": None}, "Give --sigma"),
        ({"sigma": 0}, "positive"),
        ({"architecture": "cifar_resnet21"}, "Unknown architecture"),
        ({"architecture": "resnet18"}, "fixed width"),
        ({"architecture": "wrn-27-10"}, "depth of 10, 16"),
        ({"loss": "trades"}, "Unknown loss"),
        ({"epsilon": 0.5}, "--loss smoothadv"),
        ({"loss": "gaussian", "entropy": 0.5}, "--loss consistency"),
        ({"loss": "macer", "steps": 2}, "--loss smoothadv or smoothmix"),
        ({"loss": "macer", "consistency": 10}, "one or the other"),
        ({"loss": "consistency", "copies": 1}, "2 or more copies"),
        ({"loss": "smoothadv", "noise": "split"}, "split noise has none"),
        ({"loss": "macer", "noise": "uniform"}, "radius of Gaussian"),
        ({"loss": "smoothadv", "epsilon": -1}, "0 or more"),
        ({"best_by": "loss"}, "accuracy_at_0"),
        ({"init": "a.pt"}, "decides the network"),
        ({"init": "timm:resnet18", "architecture": None, "width": None}, "no file"),
        ({"augment": "rotate"}, "Unknown augment"),
        ({"out": "data.npz"}, "is a file"),
        ({"validation_size": 51}, "too few"),
        ({"budget": 10}, "can never certify"),
        ({"data": "bytes.npz"}, "wrong units"),
        ({"data": "flat.npz"}, "takes images"),
        ({"data": "one-class.npz"}, "from 2 to"),
        ({"validation": "ten-classes.npz"}, "labels from 0 to 9"),
        ({"validation": "flat.npz"}, "shape"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(change, message, capsys):
    images, labels = shapes.draw(10, seed=0)
    np.savez("bytes.npz", images=images.astype(float), labels=labels)
    np.savez("flat.npz", images=images.reshape(10, -1), labels=labels)
    np.savez("one-class.npz", images=images, labels=0 * labels)
    np.savez("ten-classes.npz", images=images, labels=range(10))
    assert train(**change) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_diverged_model_is_not_saved(capsys):
    assert train(learning_rate=1e30, seed=0) == 2
    assert "diverged" in capsys.readouterr().err
    assert not files()


@pytest.mark.parametrize("loss", losses.__all__)
def test_a_loss_that_is_not_finite_stops_with_its_step_and_keeps_the_last_checkpoint(
    loss, monkeypatch, capsys
):
    steps, before = itertools.count(1), {}

    def spoiled(images, *_):
        if next(steps) != 5:
            return images
        before.update(files())
        return images * torch.nan

    monkeypatch.setattr(learner, "augmented", spoiled)
    assert train(loss=loss, copies=2, seed=0) == 2
    assert "epoch 2: the loss was nan at step 2 of 3. Epoch 1 is kept in out" in capsys.readouterr().err
    assert files() == before and len(before) == 3


def test_help_needs_no_torch():
    script = "import sys, certens.cli.train, certens.cli.demo; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(certens.__file__).parents[1])


@pytest.mark.parametrize("how", ["crop-flip", "crop", "flip", "none"])
def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else(how):
    image = torch.arange(1.0, 161).view(2, 8, 10)
    padded = torch.nn.functional.pad(image, [1] * 4)
    shifts = itertools.product(range(3), repeat=2) if "crop" in how else [(1, 1)]
    expected = [padded[:, top : top + 8, left : left + 10] for top, left in shifts]
    expected += [each.flip(-1) for each in expected if "flip" in how]
    found = batches.augmented(image.repeat(300, 1, 1, 1), how, torch.Generator().manual_seed(0))
    assert torch.equal(found.unique(dim=0), torch.stack(expected).unique(dim=0))


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr(demo, "SIZE", demo.Size(images=70, epochs=1, validation=2, inputs=2, n=200))


def test_the_demo_runs_twice_in_one_folder_and_suggests_commands_that_work(small_demo, capsys):
    assert main(["demo"]) == 0
    first, before = capsys.readouterr(), files("runs/demo/members")
    assert main(["demo"]) == 0
    assert capsys.readouterr().out == first.out
    assert files("runs/demo/members") == before
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "runs"]
    ending = first.out[first.out.index("## Certified") :] + first.err[first.err.index("Wrote") :]
    assert "member2" in ending and "logits" in ending and len(ending.splitlines()) <= 16
    assert Path("runs/demo/figures/classifiers.png").read_bytes().startswith(b"\x89PNG")
    report = next(line for line in first.err.splitlines() if line.startswith("  certens report"))
    assert main(shlex.split(report)[1:]) == 0
    assert "Did ensembling help" in capsys.readouterr().out
    verify = next(line for line in first.err.splitlines() if line.startswith("  certens verify"))
    assert main(shlex.split(verify)[1:]) == 0


def test_the_demo_overwrites_no_file_of_the_user(small_demo):
    Path("data.npz").rename("shapes-train.npz")
    before = files(".")
    assert main(["demo", "--out", "."]) == 2
    assert files(".") == before
