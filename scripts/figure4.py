"""Redraw Figure 4 of Petrov et al. 2023: the gaps of random ensembles of 2 to 4 members over 4 classes."""

import argparse
import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from certens import geometry
from certens.maths.regimes import REGIMES, gaps
from certens.storage import OwnFiles

CLASSES = 4


def study(ensembles: int, seed: int) -> dict[str, np.ndarray]:
    """Gaps and regimes of ensembles whose members are drawn uniformly from the simplex."""
    generator, parts = np.random.default_rng(seed), []
    for members, count in zip((2, 3, 4), generator.multinomial(ensembles, [1 / 3] * 3), strict=True):
        scores = generator.dirichlet(np.ones(CLASSES), (count, members))
        parts.append(
            {
                "members": np.full(count, members),
                "best": gaps(scores).max(1),
                "worst": gaps(scores).min(1),
                "uniform": gaps(scores.mean(1)),
                "optimal": gaps(np.einsum("im,imc->ic", geometry.best_weights(scores).numpy(), scores)),
                "regime": geometry.regimes(scores),
                "same_top": geometry.rules_out_reduction(scores),
            }
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def draw(found: dict[str, np.ndarray]) -> Figure:
    """The paper's three panels."""
    figure, line = Figure(figsize=(12, 4.3), layout="constrained"), np.array([0.0, 1.0])
    by_size = {f"{members} members": found["members"] == members for members in (2, 3, 4)}
    by_top = {"different top classes": ~found["same_top"], "same top class": found["same_top"]}
    better, worse = (np.mean(found["regime"] == name) for name in ("improvement", "reduction"))
    panels = [
        ("a) best weights", "best", "optimal", by_size),
        (f"b) uniform weights: {better:.1%} improvement", "best", "uniform", by_size),
        (f"c) uniform weights: {worse:.1%} reduction", "worst", "uniform", by_top),
    ]
    for axes, (title, member, ensemble, groups) in zip(figure.subplots(1, 3), panels, strict=True):
        if member == "best":
            ceiling = geometry.gap_ceiling(line, CLASSES)
            axes.fill_between(line, ceiling, 1, color="0.88", label="impossible (Proposition 3)")
        for label, chosen in groups.items():
            axes.scatter(found[member][chosen], found[ensemble][chosen], 9, alpha=0.7, lw=0, label=label)
        axes.plot(line, line, color="black", linewidth=0.8)
        axes.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", title=title)
        axes.set(xlabel=f"gap of the {member} member", ylabel="gap of the ensemble")
        axes.legend(loc="upper left", markerscale=2)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("figure4.png"), help="the picture to write")
    parser.add_argument("--ensembles", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.ensembles < 1 or arguments.seed < 0:
        parser.error("give one ensemble or more, and a seed of at least 0")
    found = study(arguments.ensembles, arguments.seed)
    try:
        picture = io.BytesIO()
        draw(found).savefig(picture, format=arguments.out.suffix[1:] or "png", dpi=110)
        OwnFiles(arguments.out.parent / ".certens").write(arguments.out, picture.getvalue())
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {arguments.out}: {error}")
    for name in REGIMES:
        print(f"{name:13}{np.mean(found['regime'] == name):6.1%}")


if __name__ == "__main__":
    main()
