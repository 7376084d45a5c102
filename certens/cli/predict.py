from collections.abc import Sequence
from dataclasses import dataclass

from certens.cli.flags import parse
from certens.runs.sources import Sources


@dataclass(frozen=True, kw_only=True)
class Options(Sources):
    """Write the smoothed classifier's answers to a CSV file, by the test of Cohen et al. 2019."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "predict", arguments, "checkpoints")
    from certens.runs.predictions import predict_to_file

    found = predict_to_file(options)
    print(
        f"{found.inputs} inputs: {found.correct / found.inputs:.1%} correct, "
        f"{found.abstained / found.inputs:.1%} abstained (seed {found.seed}, {found.precision})"
    )
