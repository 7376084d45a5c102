import gzip
import io
import pickle
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from certens.errors import InputError
from certens.models import CifarResNet, Classifier, fingerprint, load_model, read_checkpoint, save_checkpoint

STATE = {"weight": torch.arange(1000.0)}


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def saved(content, **options):
    return written(lambda file: torch.save(content, file, **options))


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "3")
    return buffer.getvalue()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Classifier(CifarResNet(8, width=4), "cifar10-center")


def test_a_saved_checkpoint_is_in_the_reference_format_and_comes_back_whole(tmp_path, model):
    path = tmp_path / "new" / "checkpoint.pth.tar"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1).state_dict()
    save_checkpoint(path, model, sigma=0.5, epoch=3, extra={"optimizer": optimizer})

    raw = torch.load(path, weights_only=True)
    assert (raw["arch"], raw["epoch"], raw["optimizer"]) == ("cifar_resnet8", 3, optimizer)
    nn.Sequential(nn.Identity(), CifarResNet(8, width=4)).load_state_dict(raw["state_dict"])
    loaded = load_model(path)
    assert (loaded.sigma, loaded.normalization) == (0.5, model.normalization)
    assert fingerprint(loaded) == fingerprint(model)


def test_a_failed_save_leaves_the_old_checkpoint_and_nothing_else(tmp_path, model):
    save_checkpoint(tmp_path / "c", model, sigma=0.5, epoch=1)
    with pytest.raises(TypeError):
        save_checkpoint(tmp_path / "c", model, sigma=0.5, epoch=2, extra={"bad": (n for n in "ab")})
    assert read_checkpoint(tmp_path / "c")["epoch"] == 1
    assert [each.name for each in tmp_path.iterdir()] == ["c"]


def test_a_full_disk_is_named_when_saving(tmp_path, model):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write"):
            save_checkpoint(tmp_path / "c", model, sigma=0.5, epoch=1, extra={"large": torch.zeros(10**5)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_the_fingerprint_follows_weights_and_normalisation_but_not_layout(model):
    original = fingerprint(model)
    assert fingerprint(model.to(memory_format=torch.channels_last)) == original
    assert fingerprint(Classifier(model.network, "cifar10")) != original
    model.network.bn1.running_mean[0] += 1e-6
    assert fingerprint(model) != original


def holding(tensor):
    module = nn.Module()
    module.register_buffer("held", tensor)
    return module


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_the_fingerprint_follows_the_values_and_places_in_a_sparse_tensor(sparse):
    eye = torch.eye(3)
    first, same, scaled, moved = (fingerprint(holding(sparse(m))) for m in (eye, eye, 2 * eye, eye.flip(0)))
    assert first == same and len({first, scaled, moved}) == 3


def test_one_number_cut_from_a_matrix_has_the_fingerprint_of_its_copy():
    column = torch.tensor([[1.0, 2.0, 3.0]])[:, 1]
    assert fingerprint(holding(column)) == fingerprint(holding(torch.tensor([2.0])))


@pytest.mark.parametrize("zip_format", [True, False])
def test_code_in_a_file_is_never_run(tmp_path, zip_format):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "c").write_bytes(saved(STATE | {"x": Payload()}, _use_new_zipfile_serialization=zip_format))
    with pytest.raises(InputError, match="could run code"):
        read_checkpoint(tmp_path / "c")
    assert not (tmp_path / "ran").exists()


def test_reading_leaves_torchs_list_of_safe_types_as_it_was(tmp_path):
    torch.save(STATE | {"folder": tmp_path}, tmp_path / "c")
    with torch.serialization.safe_globals([np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        assert read_checkpoint(tmp_path / "c")["folder"] == tmp_path
        assert set(torch.serialization.get_safe_globals()) == before


FOREIGN = [
    (b"", "starts with ''"),
    (saved(STATE)[:-100], "truncated"),
    (saved(STATE, _use_new_zipfile_serialization=False)[:-100], "truncated"),
    (saved(STATE, _use_new_zipfile_serialization=False)[:200], "truncated"),
    (safetensors.torch.save(STATE)[:-100], "truncated"),
    (saved(nn.Linear(2, 2)), r"torch\.nn\.modules\.linear\.Linear.*state_dict"),
    (saved(STATE, pickle_protocol=4), "pickle protocol"),
    (saved(torch.ones(3)), "holds a Tensor"),
    (pickle.dumps({"a": 1}, protocol=2), "not from torch.save"),
    (b"version https://git-lfs.github.com/spec/v1\n", "git-lfs.*\n.*git lfs pull"),
    (b"\n<!DOCTYPE html><html>", "DOCTYPE html.*\nDownload it again"),
    (gzip.compress(b"weights"), "\n.*unpack it"),
    (written(lambda file: np.savez(file, images=np.ones(3))), "not from torch.save"),
    (zipped("m/data.pkl", "m/constants.pkl", "m/version"), "TorchScript"),
    (zipped("models/checkpoint.pth.tar"), "\n.*unpack it"),
    (b"idx\tlabel\n", "starts with 'idx"),
]


@pytest.mark.parametrize(("content", "message"), FOREIGN, ids=range(len(FOREIGN)))
def test_a_truncated_or_foreign_file_is_told_for_what_it_is(tmp_path, content, message):
    (tmp_path / "c.pth.tar").write_bytes(content)
    with pytest.raises(InputError, match=rf"c\.pth\.tar .*{message}"):
        load_model(tmp_path / "c.pth.tar")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot read the checkpoint"):
        load_model(tmp_path / "absent.pt")
    with pytest.raises(InputError, match=r"no config\.json"):
        load_model(tmp_path)
