from collections.abc import Sequence

from certens.cli.certify import note_shard_done
from certens.cli.flags import parse
from certens.runs.settings import PredictSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse(PredictSettings, "predict", arguments, "checkpoints")
    from certens.maths.proofs import ABSTAIN
    from certens.runs.predictions import predict_to_file

    store, rows = predict_to_file(settings)
    if not rows:
        note_shard_done(store, str(store.table))
        return
    correct = sum(row.predict == row.label for row in rows) / len(rows)
    abstained = sum(row.predict == ABSTAIN for row in rows) / len(rows)
    chosen = store.spec.settings
    print(
        f"{len(rows)} inputs: {correct:.1%} correct, {abstained:.1%} abstained "
        f"(seed {chosen.seed}, {chosen.precision})"
    )
