"""The bounds that the last look might give, if the samples so far were unlucky. They certify nothing."""

from dataclasses import replace

import numpy as np

from certens.maths import binomial
from certens.maths.arrays import Floats, Integers
from certens.maths.bounds import Bounds, Evidence, bounds_from
from certens.maths.method import Method
from certens.maths.normal import largest_gradient, quantile
from certens.maths.spending import divide
from certens.maths.tally import Summary


def hoped_for(summary: Summary, method: Method, risk: Floats) -> Bounds:
    """The last look beats each of these with a probability of about `risk`, (inputs, classifiers)."""
    seen, samples, n = Evidence.of(summary, method), summary.samples, method.n
    spent = divide(method, summary.pilot_rate, np.full_like(samples, n), summary.counts.shape[-1])
    hoped = replace(
        seen, misses=_fewest(seen.misses, samples, n, risk), rivals=_fewest(seen.rivals, samples, n, risk)
    )
    if seen.member_misses is not None and (k := method.mixture) is not None:
        hoped = replace(hoped, member_misses=_fewest(seen.member_misses, samples[:, [k]], n, risk[:, [k]]))
    if seen.curvature is not None:  # as if all of it were noise
        shrunk = seen.curvature * np.sqrt(samples / n)[..., None, None]
        hoped = replace(hoped, curvature=np.minimum(seen.curvature, shrunk))
    if seen.gradient is None:
        return bounds_from(hoped, spent, method)

    # A radius grows with ‖m‖₂ from below, and falls with every bound from above.
    small, large = _gradients(seen.gradient, method, samples, hoped.misses / n, -quantile(risk))
    norm = bounds_from(replace(hoped, gradient=large, curvature=None), spent, method).norm
    return replace(bounds_from(replace(hoped, gradient=small), spent, method), norm=norm)


def _fewest(count: Floats | Integers, samples: Integers, n: int, risk: Floats) -> Floats:
    # The rates now and at n differ with variance q(1 − q)(1/samples − 1/n), as if the count were larger.
    scale = n / np.where(samples < n, n - samples, n)
    lowest_rate = binomial.lower_bound(count * scale, samples * scale, risk)
    return np.maximum(np.floor(n * lowest_rate), count)


def _gradients(
    statistics: Floats, method: Method, samples: Integers, miss_rate: Floats, deviations: Floats
) -> tuple[Floats, Floats]:
    """The statistics at n, if the gradient is that many deviations smaller than it seems, and larger."""
    cross, first, peak, total = np.moveaxis(statistics, -1, 0)
    d = np.array([ball.dimension for ball in method.balls])
    n, luck = samples[..., None], deviations[..., None]
    # The variance of one coordinate of Z: now, at n, and of the change between the two.
    now = np.maximum(first**2 - cross, 0)[..., :1] / d[0] / 2
    later = now * n / method.n
    change = now - later

    spread = 2 * np.sqrt(d * (now**2 - later**2) + np.maximum(cross, 0) * change)  # of X·Y
    most = largest_gradient(np.minimum(miss_rate, 0.5))[..., None] ** 2
    low, high = (np.clip(cross + sign * luck * spread, 0, most) for sign in (-1, 1))

    # A norm of Z is partly that of m and partly noise, and no less than the noise's own.
    shrink = np.sqrt(n / method.n)
    least_peak = peak - (np.sqrt(2 * np.log(2 * d)) + luck) * (np.sqrt(now) - np.sqrt(later))
    is_ray = np.array([ball.ray for ball in method.balls])
    peak = np.where(is_ray, peak - luck * np.sqrt(change), np.maximum(least_peak, peak * shrink))
    squared = np.maximum(total - luck * np.sqrt(d * change), 0) ** 2 - 2 / np.pi * d**2 * change
    total = np.maximum(np.sqrt(np.maximum(squared, 0)), total * shrink)

    small, large = (np.stack([x, np.sqrt(x + 2 * d * later), peak, total], -1) for x in (low, high))
    return small, large
