"""The Fréchet and kernel distances between two sets of embeddings, in memory that does not grow with them."""

from functools import cached_property

import numpy as np

_BLOCK = 1024


class Cloud:
    """The moments of all the embeddings that were added, and a seeded random choice of `kept` of them."""

    def __init__(self, kept: int) -> None:
        self.count, self._kept = 0, kept
        self._random = np.random.default_rng(0)
        self._chosen: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        if not self.count:
            # Sums are taken around the first row, so that a large mean cancels no digits.
            self._origin, size = rows[0].copy(), rows.shape[1]
            self._sum, self._products = np.zeros(size), np.zeros((size, size))
        centred = rows - self._origin
        self._sum += centred.sum(axis=0)
        self._products += centred.T @ centred
        for row in rows:  # Reservoir sampling.
            self.count += 1
            if len(self._chosen) < self._kept:
                self._chosen.append(row.copy())
            elif (place := self._random.integers(self.count)) < self._kept:
                self._chosen[place] = row.copy()

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / self.count

    @cached_property
    def covariance_root(self) -> np.ndarray:
        """A matrix R for which R Rᵀ is the unbiased covariance."""
        covariance = (self._products - np.outer(self._sum, self._sum) / self.count) / (self.count - 1)
        values, vectors = np.linalg.eigh(covariance)
        # With fewer rows than columns most are 0, and their roots would magnify the rounding.
        values[values < values.max() * len(values) * np.finfo(float).eps] = 0
        return vectors * np.sqrt(values)

    @cached_property
    def chosen(self) -> np.ndarray:
        return np.stack(self._chosen)

    @cached_property
    def own_kernel(self) -> float:
        """The mean kernel of two different rows."""
        rows = self.chosen
        diagonal = ((np.square(rows).mean(axis=1) + 1) ** 3).sum()
        return float(_kernel_sum(rows, rows) - diagonal) / (len(rows) * (len(rows) - 1))


def frechet_distance(ours: Cloud, theirs: Cloud) -> float:
    """Squared, as it is always reported. The trace of the root of a product is a sum of singular values."""
    left, right = ours.covariance_root, theirs.covariance_root
    shared = np.linalg.svd(left.T @ right, compute_uv=False).sum()
    spread = np.square(left).sum() + np.square(right).sum() - 2 * shared
    return max(0.0, float(np.square(ours.mean - theirs.mean).sum() + spread))


def kernel_distance(ours: Cloud, theirs: Cloud) -> float:
    """The unbiased estimate of the squared MMD under the kernel (x·y / d + 1)³. It can fall below 0."""
    across = _kernel_sum(ours.chosen, theirs.chosen) / (len(ours.chosen) * len(theirs.chosen))
    return ours.own_kernel + theirs.own_kernel - 2 * across


def _kernel_sum(left: np.ndarray, right: np.ndarray) -> float:
    blocks = (
        left[start : start + _BLOCK] @ right.T / left.shape[1] + 1 for start in range(0, len(left), _BLOCK)
    )
    return float(sum((block * block * block).sum() for block in blocks))
