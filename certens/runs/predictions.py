"""Predictions for a data set, as one CSV file."""

from dataclasses import dataclass
from pathlib import Path

from certens.certification.smoothing import Answers, Smoothing, check_predictable
from certens.errors import InputError
from certens.maths.certificates import ABSTAIN
from certens.runs.loading import load
from certens.runs.sources import Sources


@dataclass(frozen=True)
class Totals:
    inputs: int
    correct: int
    abstained: int
    seed: int
    precision: str


def predict_to_file(settings: Sources) -> Totals:
    """Write `idx, label, predict, correct`, to `FILE.partial` until it is whole. No rows are overwritten."""
    check_predictable(settings)
    path = Path(settings.out).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder, and predictions go into a file. Choose another --out.")
    partial = path.with_name(f"{path.name}.partial")
    if path.is_file() and len(path.read_bytes().splitlines()) > 1:
        raise InputError(f"{path} already has rows in it. Choose another --out, or delete it.")
    loaded = load(settings)
    smoothing = Smoothing(loaded.members, loaded.examples, settings)
    count, correct, abstained = len(loaded.indices), 0, 0
    smoothing.prepare(count)
    loaded.dataset.check_classes(smoothing.classes)
    path.parent.mkdir(parents=True, exist_ok=True)

    def save(found: Answers) -> None:
        nonlocal correct, abstained
        for index, answer in zip(found.index.tolist(), found.prediction.tolist(), strict=True):
            label = int(loaded.dataset.labels[index])
            print(index, label, answer, int(answer == label), sep=",", file=file, flush=True)
            correct, abstained = correct + (answer == label), abstained + (answer == ABSTAIN)

    with partial.open("w") as file:
        print("idx,label,predict,correct", file=file)
        smoothing.predict(loaded.inputs, loaded.indices, save, lambda fault: None, progress=True)
    partial.replace(path)
    return Totals(count, correct, abstained, smoothing.seed, smoothing.precision)
