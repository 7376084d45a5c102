"""Predictions for a data set: one CSV file, made from the records in a folder beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from certens.certification.smoothing import Answers, Smoothing, check_predictable
from certens.errors import InputError
from certens.runs import identity
from certens.runs.attempt import Attempt
from certens.runs.loading import Loaded
from certens.runs.settings import PredictSettings
from certens.runs.specification import PredictSpecification
from certens.runs.store import Store
from certens.storage import OwnFiles

_SUFFIX = ".run"


@dataclass(frozen=True, order=True)
class Prediction:
    idx: int
    label: int
    predict: int


class Predictions(Store[PredictSpecification]):
    """The folder FILE.run."""

    kind = PredictSpecification

    @property
    def table(self) -> Path:
        return self.folder.with_suffix("")

    def has_tables(self) -> bool:
        return self.table.exists()

    def discard_tables(self) -> None:
        _own_files(self.folder).remove(self.table)

    def write_table(self) -> list[Prediction]:
        """Write the file whole, with every finished input. Any number of processes may do so at once."""
        while True:
            withdrawals = self.withdrawals()
            rows = sorted(self._row(head.idx, line) for head, line in self.finished())
            lines = [f"{row.idx},{row.label},{row.predict},{row.predict == row.label:d}\n" for row in rows]
            _own_files(self.folder).write(
                self.table, "".join(["idx,label,predict,correct\n", *lines]).encode()
            )
            if not self.overtaken({row.idx for row in rows}, withdrawals):
                return rows

    def _row(self, index: int, line: bytes) -> Prediction:
        try:
            return msgspec.json.decode(line, type=Prediction)
        except msgspec.DecodeError:
            raise self.malformed(f"idx {index}: its") from None


class Predicting(Attempt[PredictSettings, Smoothing, Predictions]):
    kind = Predictions

    def _make_job(self, settings: PredictSettings) -> Smoothing:
        return Smoothing(self.loaded.members, self.loaded.examples, settings)

    def _specify(self, settled: PredictSettings) -> PredictSpecification:
        return identity.specify_predictions(self.job, self.loaded, settled)

    def _sample(self) -> None:
        self.job.predict(self._read, self.todo, self._keep, self._withdraw, progress=self.progress)

    def _keep(self, found: Answers) -> None:
        fields = [{"predict": answer} for answer in found.prediction.tolist()]
        self._save(found.index, np.full(len(fields), self.settings.n), found.forms, fields)


def predict_to_file(
    settings: PredictSettings,
    *,
    loaded: Loaded | None = None,
    only: Sequence[int] | None = None,
    progress: bool = True,
) -> tuple[Predictions, list[Prediction] | None]:
    """Predict what this shard still lacks. Also returns the file's rows, once every shard is done."""
    check_predictable(settings)
    path = Path(settings.out).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder, and predictions go into a file. Choose another --out.")
    folder = path.with_name(path.name + _SUFFIX)
    _own_files(folder).check(path)
    attempt = Predicting(settings, folder, loaded=loaded, only=only, progress=progress)
    attempt.work()
    if attempt.is_last():
        return attempt.store, attempt.store.write_table()
    if attempt.todo and attempt.store.has_tables():  # from a process that asked for fewer inputs
        attempt.store.write_table()
    return attempt.store, None


def _own_files(folder: Path) -> OwnFiles:
    return OwnFiles(folder / "written")
