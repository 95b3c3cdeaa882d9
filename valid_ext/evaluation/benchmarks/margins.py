"""The margin, yes's lead over no in nats, and how well it tells true questions from false ones."""

from collections.abc import Callable, Sequence

import numpy as np

# A method that rules out yes or no is certain. Such a question ranks beyond all that it leaves open, and
# among its like by the model's own margin. So a push on the open ones changes no rank.
CERTAIN = 1000.0


def method_margins(model: np.ndarray, method: np.ndarray) -> list[float]:
    """Each is `[questions, 2]`: the log-probabilities of yes and of no, before the method and after it."""
    yes_left, no_left = np.isfinite(method).T
    yes, no = np.nan_to_num(np.where((yes_left & no_left)[:, None], method, model).astype(float)).T
    lead = (yes - no).clip(-CERTAIN / 2, CERTAIN / 2)
    return (lead + CERTAIN * (yes_left.astype(int) - no_left)).tolist()


def auroc(
    margins: Sequence[float], labels: Sequence[bool], photos: Sequence[int]
) -> Callable[[np.ndarray], np.ndarray]:
    """The share of pairs of a true and a false question in which the true one has the larger margin.

    A tie counts half. The result is a function of `weights[..., photo]`, the times that each photo counts.
    """
    order = np.argsort(margins)
    margin, true, photo = (np.asarray(values)[order] for values in (margins, labels, photos))
    below, up_to = (np.searchsorted(margin[~true], margin[true], side) for side in ("left", "right"))

    def weighted(weights: np.ndarray) -> np.ndarray:
        yeses, noes = weights[..., photo[true]], weights[..., photo[~true]]
        passed = np.insert(noes.cumsum(-1), 0, 0, axis=-1)
        wins = (yeses * (passed[..., below] + passed[..., up_to])).sum(-1) / 2
        pairs = yeses.sum(-1) * passed[..., -1]
        return np.where(pairs > 0, 100 * wins / np.maximum(pairs, 1), 50.0)

    return weighted
