"""Looks over a few calls for the statistics in which the kernel stands out. Fresh calls then test those.

Nothing here decides a verdict, so its z-scores may be rough: a false suspicion only costs time.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from kverify._judge.distributions.features import Array, Feature

SUSPICIOUS = 4.0  # standard errors, for a single statistic
_STANDS_OUT = 1.2  # times the largest deviation that as many of the reference's calls show
_DEPENDENT = ("size", "value", "spread", "label")  # the features in which shared draws are looked for
_LONGEST = {
    False: 2**13,
    True: 2**15,
}  # elements that are searched for them, by whether there are several calls
_LEAST_POOLED = 16  # values of the kernel, for a mean over part of a tensor
_TINY = 1e-9


@dataclass(frozen=True)
class Suspect:
    """A statistic of one call, or of two in a row, that may be larger for the kernel.

    It is the mean of a feature over the elements at `where`. With a `lag`, it is the mean product of the
    feature and itself so many elements later, in the same call or `across` two.
    """

    feature: Feature
    where: tuple[int | None, ...] = ()  # an index for each of the first axes, or None for all
    lag: int | None = None
    across: bool = False
    sign: int = 1
    score: float = 0.0  # above 1, it is suspicious
    error: float = 0.0  # of the difference between the two sides' means

    @property
    def index(self) -> tuple[int | slice, ...]:
        """`where`, in all calls."""
        return tuple(slice(None) if each is None else each for each in (None, *self.where))

    def values(self, feature: Array) -> Array:
        """Its value for each call, or for each two."""
        if self.lag is None:
            return _means(feature[self.index])
        first, second = self._paired(feature)
        return _means(first * second)

    def slack(self, feature: Array, moves: Array) -> Array:
        """How far rounding may have moved those values, given how far it may have moved the feature."""
        if self.lag is None:
            return _means(moves[self.index])
        (first, second), (first_moves, second_moves) = self._paired(np.abs(feature)), self._paired(moves)
        return _means(first * second_moves + second * first_moves + first_moves * second_moves)

    def _paired(self, feature: Array) -> tuple[Array, Array]:
        flat, lag = feature.reshape(len(feature), -1), self.lag or 0
        first, second = (flat[0::2], flat[1::2]) if self.across else (flat, flat)
        count = flat.shape[1] - abs(lag)
        return first[:, max(-lag, 0) :][:, :count], second[:, max(lag, 0) :][:, :count]


def _means(x: Array) -> Array:
    return np.asarray(x.reshape(len(x), -1).mean(1, dtype=np.float64))


def screen(features: Mapping[Feature, Array], references: int) -> list[Suspect]:
    """The leading statistic of each family. The `references` come first, then the kernel's calls."""
    found: list[Suspect] = []
    for feature, x in features.items():
        if not x[references:].any() and not x[:references].any():
            continue
        calls = len(x) - references
        found += _of_means(feature, x, references)
        if feature.kind in _DEPENDENT and (calls > 1 or feature.kind != "spread"):
            found += _of_products(feature, x.reshape(len(x), -1)[:, : _LONGEST[calls > 1]], references)
            found += _of_wraps(feature, x.reshape(len(x), -1), references, _LONGEST[calls > 1])
    return found


def _of_means(feature: Feature, x: Array, references: int) -> Iterator[Suspect]:
    """Over the whole tensor, over each index of each axis and, given several calls, for each element."""
    shape, flat = x.shape[1:], x.reshape(len(x), -1)
    # As if the elements were independent. A few calls alone would often give too small a variance.
    variance = float(flat[:references].var(0, ddof=1).mean())
    if (whole := _leading(feature, _means(x)[:, None], references, variance / flat.shape[1])) is not None:
        yield whole[1]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    calls, least = len(x) - references, 1 if feature.kind in ("far", "impossible") else _LEAST_POOLED
    for axis in (each for each in axes if len(axes) > 1 and calls * flat.shape[1] / shape[each] >= least):
        profile = x.mean(tuple(other + 1 for other in range(len(shape)) if other != axis))
        if leading := _leading(feature, profile, references):
            yield replace(leading[1], where=(*(None,) * axis, leading[0]))
    if axes and calls >= least and (leading := _leading(feature, flat, references)):
        yield replace(leading[1], where=tuple(map(int, np.unravel_index(leading[0], shape))))


def _of_products(feature: Feature, flat: Array, references: int) -> Iterator[Suspect]:
    """At every lag within a call, and between two calls in a row."""
    if (count := flat.shape[1]) == 1 and len(flat) - references < 2:
        return
    size = 1 << (2 * count - 1).bit_length()
    spectra = torch.fft.rfft(torch.from_numpy(flat - flat[:references].mean()), size)  # numpy's is slower
    # For one variance at every lag. The last have so few products that one rare pair would stand out.
    weights = 1 / np.sqrt(np.maximum(count - np.arange(count, dtype=np.float32), count / 8))
    within = torch.fft.irfft(spectra.conj() * spectra, size).numpy()[:, 1:count] * weights[1:]
    if count > 1 and (leading := _leading(feature, within, references, prefers_first=True)):
        yield replace(leading[1], lag=leading[0] + 1)
    if len(flat) - references > 1:
        products = torch.fft.irfft(spectra[0::2].conj() * spectra[1::2], size).numpy()
        earlier = products[:, size - count + 1 :] * weights[:0:-1]
        across = np.concatenate([earlier, products[:, :count] * weights], 1)
        if leading := _leading(feature, across, references // 2):
            yield replace(leading[1], lag=leading[0] + 1 - count, across=True)


def _of_wraps(feature: Feature, flat: Array, references: int, lag: int) -> Iterator[Suspect]:
    """At the powers of two from `lag` up, where an offset of too few bits wraps."""
    while (count := flat.shape[1] - lag) >= _LEAST_POOLED:
        products = _means(flat[:, :count] * flat[:, lag:])[:, None]
        if leading := _leading(feature, products, references, float(flat[0].var()) ** 2 / count):
            yield replace(leading[1], lag=lag)
        lag *= 2


def _leading(
    feature: Feature, values: Array, references: int, least_variance: float = 0, prefers_first: bool = False
) -> tuple[int, Suspect] | None:
    """The member of a family that stands out most. `values` has calls by members."""
    theirs, ours = values[:references], values[references:]
    z, error = _z_scores(ours, theirs, least_variance)
    sizes = np.abs(z)
    best, limit = int(sizes.argmax()), SUSPICIOUS
    if (members := len(z)) > 1:
        limit = max(limit, 2 + math.sqrt(2 * math.log(members)))
        if sizes[best] > limit:  # rare events are far from normal, so see what the reference's own calls get
            own = _z_scores(theirs[-len(ours) :], theirs[: -len(ours)], least_variance)[0]
            limit = max(limit, _STANDS_OUT * float(np.abs(own).max()))
        if sizes[best] <= limit:
            return None
    if prefers_first:  # a period shows at each of its multiples
        best = int((sizes >= max(0.75 * sizes[best], limit)).argmax())
    sign = 1 if z[best] > 0 else -1
    return best, Suspect(feature, sign=sign, score=float(sizes[best]) / limit, error=float(error[best]))


def _z_scores(ours: Array, theirs: Array, least_variance: float) -> tuple[Array, Array]:
    """Each column's, and its standard error. A few calls may give one column far too small a variance."""
    variance = theirs.var(0, ddof=1)
    variance = np.maximum(variance, max(float(variance.mean()), least_variance))
    error = np.sqrt(variance * (1 / len(ours) + 1 / len(theirs))) + _TINY
    return (ours.mean(0) - theirs.mean(0)) / error, error
