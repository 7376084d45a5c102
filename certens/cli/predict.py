from collections.abc import Sequence

from certens.cli.flags import parse
from certens.console import note
from certens.runs.settings import PredictSettings


def main(arguments: Sequence[str]) -> None:
    settings = parse(PredictSettings, "predict", arguments, "checkpoints")
    from certens.maths.proofs import ABSTAIN
    from certens.runs.predictions import predict_to_file

    store, rows = predict_to_file(settings)
    if not rows:
        note(f"This shard is done. The last one to finish writes {store.table}.")
        if store.withdrawals():
            note("An audit has withdrawn a form. Run the shards again that ended before it did.")
        return
    correct = sum(row.predict == row.label for row in rows) / len(rows)
    abstained = sum(row.predict == ABSTAIN for row in rows) / len(rows)
    chosen = store.spec.settings
    print(
        f"{len(rows)} inputs: {correct:.1%} correct, {abstained:.1%} abstained "
        f"(seed {chosen.seed}, {chosen.precision})"
    )
