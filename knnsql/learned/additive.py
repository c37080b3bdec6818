"""The additive model: link(mean) = intercept + Σ effect_j(x_j).

A number's effect is linear between knots, with a penalty on its slope and bend. A category's is a ridge-penalised
value for each level. Each column's penalty is set by maximising the evidence (MacKay's update), so a column that
says nothing about the label is shrunk to nothing.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from knnsql.learned.distance import Curve, interpolate, locate
from knnsql.learned.sample import Sample
from knnsql.native.kernel import Kernel
from knnsql.parallel import Workers

# The joint fit takes time in the cube of its coefficients, so knots are fewer where columns are many.
COEFFICIENTS, MOST_KNOTS, FEWEST_KNOTS = 600, 33, 5
# A category with more levels than this is fitted afterwards, on the residuals.
JOINT_LEVELS = 64
# With more columns than this, the joint fit is too slow, and numbers get straight lines. The trees add the bends.
WIDE = 128
# Twice the log Bayes factor that a column needs to be fitted on the residuals. Noise, such as an id, stays below it.
LEAST_EVIDENCE = 4.0
# Newton steps, each with an update of the penalties. The fit changes little after these.
STEPS = 6
# The trees' bins for values that were seen. A missing number has bin 0, in a histogram group of its own.
FIRST_BIN, LAST_BIN = 8, 255


class Basis(NamedTuple):
    """A column's effect at row i is (1 - share[i]) b[left[i]] + share[i] b[left[i] + 1]."""

    knots: np.ndarray
    left: np.ndarray
    share: np.ndarray
    size: int  # knots or levels, and one for a missing or unseen value

    def at_rows(self, b: np.ndarray) -> np.ndarray:
        return interpolate(b, self.left, self.share)


def fit_additive(sample: Sample, workers: Workers) -> tuple[tuple[Curve, ...], np.ndarray]:
    """Each column's curve, and the intercept."""
    sizes = [len(texts) + 1 for texts in sample.categories if texts is not None and len(texts) < JOINT_LEVELS]
    numbers = sum(texts is None for texts in sample.categories)
    knots = int(np.clip((COEFFICIENTS - sum(sizes)) // max(numbers, 1), FEWEST_KNOTS, MOST_KNOTS))
    bases = [_basis(column, texts, knots) for column, texts in zip(sample.matrix.T, sample.categories, strict=True)]

    mean = (sample.targets @ sample.row_weights + 1e-3) / (sample.row_weights.sum() + 2e-3)
    intercept = mean if sample.link == "identity" else np.log(mean / (1 - mean) if sample.link == "logit" else mean)
    scores = np.repeat(intercept[:, None], len(sample.labels), axis=1)
    effects = [np.zeros((len(mean), basis.size)) for basis in bases]
    varying = [j for j, basis in enumerate(bases) if np.ptp(basis.left + basis.share) and np.ptp(sample.labels)]
    if len(bases) > WIDE:
        first, solve = [j for j in varying if sample.categories[j] is None], _fit_lines
    else:
        first, solve = [j for j in varying if bases[j].size <= JOINT_LEVELS], _fit_jointly
        # If there are still far too many coefficients, the largest categories are left to the residuals.
        first.sort(key=lambda j: (sample.categories[j] is not None, bases[j].size))
        first = first[: np.searchsorted(np.cumsum([bases[j].size for j in first]), 1.5 * COEFFICIENTS)]
    if first:
        for j, effect in zip(first, solve(sample, [bases[j] for j in first], scores, workers), strict=True):
            effects[j] = effect
            scores += bases[j].at_rows(effect)
    for j in sorted(set(varying) - set(first)):
        workers.check()
        effects[j] = _fit_levels(sample, bases[j], scores)
        scores += bases[j].at_rows(effects[j])
    return tuple(map(_curve, bases, sample.categories, effects, strict=True)), scores.mean(axis=1)


def _basis(column: np.ndarray, texts: Sequence[str | None] | None, count: int) -> Basis:
    """Knots lie at quantiles. Where repeated values make those coincide, quantiles of the distinct values fill up."""
    if texts is not None:
        return Basis(np.empty(0), column.astype(np.intp) % (len(texts) + 1), np.zeros(len(column)), len(texts) + 1)
    seen = np.sort(column[~np.isnan(column)])
    knots = distinct = np.unique(seen) if len(seen) else np.zeros(1)
    if len(distinct) > count:
        knots = np.unique(seen[np.linspace(0, len(seen) - 1, count).astype(np.intp)])
        knots = np.union1d(knots, distinct[np.linspace(0, len(distinct) - 1, count - len(knots)).astype(np.intp)])
    return Basis(knots, *locate(knots, column), len(knots) + 1)


@functools.cache
def _penalty(size: int, smooth: bool) -> np.ndarray:
    """Ridge for levels. For knots, squared slope and bend, with a little ridge to make it positive definite."""
    penalty, m = np.eye(size), size - 1
    if smooth:
        slope, bend = (np.diff(np.eye(m), order, axis=0) for order in (1, 2))
        penalty[:m, :m] = 1e-2 * np.eye(m) + np.sqrt(m - 1) * slope.T @ slope + m * bend.T @ bend
    return penalty


@Kernel
def _add_gram(index: np.ndarray, value: np.ndarray, curvature: np.ndarray, gram: np.ndarray) -> None:
    """The lower triangle of XᵀHX, where row i of X has value[i] at the increasing places index[i]."""
    for i in range(len(index)):
        places, values = index[i], value[i]
        for a in range(len(places)):
            row, scaled = gram[places[a]], curvature[i] * values[a]
            for b in range(a + 1):
                row[places[b]] += scaled * values[b]


def _fit_jointly(sample: Sample, bases: list[Basis], offset: np.ndarray, workers: Workers) -> list[np.ndarray]:
    """Newton steps b += (XᵀHX + Σ λ_j P_j)⁻¹ gradient, each followed by λ_j = noise · freedom_j / b_jᵀ P_j b_j."""
    starts = np.cumsum([0, *(basis.size for basis in bases)])
    parts, size = [slice(*ends) for ends in pairwise(starts)], starts[-1] + 1
    entries = []
    for start, (_, left, share, count) in zip(starts[:-1], bases, strict=True):
        entries.append((start + left, 1 - share))
        if share.any():
            entries.append((start + np.minimum(left + 1, count - 1), share))
    r, n = offset.shape
    entries.append((np.full(n, size - 1), np.ones(n)))
    index, value = (np.column_stack(arrays) for arrays in zip(*entries, strict=True))
    places = index.astype(np.uint32)
    penalties = [_penalty(basis.size, len(basis.knots) > 0) for basis in bases]
    strengths, b, scores = np.full(len(bases), 5.0), np.zeros((r, size)), offset
    for step in range(STEPS):
        workers.check()
        gradient, curvature = sample.derivatives(scores)
        if step == 0 or sample.link != "identity":
            gram = np.zeros((size, size))
            _add_gram(index.size * index.shape[1] // 2, places, value, curvature, gram)
            gram += np.tril(gram, -1).T
        hessian = gram.copy()
        hessian[-1, -1] += 1e-6
        slope = np.array([np.bincount(index.ravel(), (value * g[:, None]).ravel(), size) for g in gradient])
        for part, penalty, strength in zip(parts, penalties, strengths, strict=True):
            hessian[part, part] += strength * penalty
            slope[:, part] -= strength * b[:, part] @ penalty
        inverse = np.linalg.inv(hessian)
        change = slope @ inverse
        moved = np.array([np.vecdot(row.take(index), value) for row in change])
        # A full step can overshoot where the link is exponential.
        damping = 1.0 if sample.link == "identity" else 5 / max(np.abs(moved).max(), 5)
        b, scores = b + damping * change, scores + damping * moved
        freedom = [
            len(p) - s * np.sum(inverse[at, at] * p) for at, p, s in zip(parts, penalties, strengths, strict=True)
        ]
        noise = _dispersion(sample, scores) * n / max(n - sum(freedom), 1)
        roughness = [np.sum(b[:, part] @ penalty * b[:, part]) for part, penalty in zip(parts, penalties, strict=True)]
        strengths = np.clip(r * noise * np.maximum(freedom, 1e-3) / np.maximum(roughness, 1e-12), 0.02, 1e6)
    offset += b[:, -1:]  # the change of intercept
    return [b[:, part] for part in parts]


def _dispersion(sample: Sample, scores: np.ndarray) -> float:
    """The variance of the residuals over the one that the link implies."""
    if sample.link == "logit":
        return 1.0
    gradient, curvature = sample.derivatives(scores)
    return float(np.mean(gradient**2 / sample.row_weights) / curvature.mean()) + 1e-12


def _fit_lines(sample: Sample, bases: list[Basis], offset: np.ndarray, workers: Workers) -> list[np.ndarray]:
    """One Newton step of ridge regression on quantiles. A column's prior variance grows with its own z-score."""
    gradient, curvature = sample.derivatives(offset)
    lines = [np.r_[np.arange(basis.size - 1), basis.size / 2 - 1] for basis in bases]
    x = np.array([basis.at_rows(line) for basis, line in zip(bases, lines, strict=True)])
    centres, spreads = x.mean(axis=1), x.std(axis=1) + 1e-9
    x = (x - centres[:, None]) / spreads[:, None]
    squared_z = np.mean((x @ gradient.T) ** 2, axis=1) / (np.mean(gradient**2) * x.shape[1] + 1e-12)
    # Chance alone seldom gives z² above 4. The floor leaves room for many weak columns to add up.
    prior = np.maximum(squared_z - 4, 0) + 0.5
    prior = np.sqrt(prior / prior.sum() / curvature.mean())
    x *= prior[:, None] * np.sqrt(curvature)
    y = (gradient / np.sqrt(curvature)).T
    workers.check()
    if len(x) < len(y):
        b = np.linalg.solve(x @ x.T + np.eye(len(x)), x @ y)
    else:
        b = x @ np.linalg.solve(x.T @ x + np.eye(len(y)), y)
    b *= (prior / spreads)[:, None]
    return [np.outer(slope, line - centre) for slope, line, centre in zip(b, lines, centres, strict=True)]


def _fit_levels(sample: Sample, basis: Basis, scores: np.ndarray) -> np.ndarray:
    """Random effects G / (H + λ) on the residuals, with the λ of greatest evidence, or none if that is slight."""
    gradient, curvature = sample.derivatives(scores)
    g = np.array([np.bincount(basis.left, row, basis.size) for row in gradient])
    h = np.bincount(basis.left, curvature, basis.size)
    strengths = curvature.mean() * 2.0 ** np.arange(-1, 13)[:, None]
    noise = np.mean(gradient**2) / curvature.mean() + 1e-12
    evidence = np.sum((g**2).sum(axis=0) / (h + strengths) / noise - len(g) * np.log1p(h / strengths), axis=1)
    return g / (h + strengths[evidence.argmax()]) * (evidence.max() > LEAST_EVIDENCE)


def _curve(basis: Basis, texts: Sequence[str | None] | None, effects: np.ndarray) -> Curve:
    """A column's table, with its effects centred. Seven decimals are plenty, and keep the JSON short."""
    knots, counts = basis.knots, np.bincount(basis.left, minlength=basis.size)
    effects = effects - basis.at_rows(effects).mean(axis=1, keepdims=True)
    if not counts[-1]:
        effects[:, -1] = 0.0
    # Of several outputs, the column's own coordinate is the combination that varies most.
    main = effects[0] if len(effects) == 1 else np.linalg.eigh(effects * counts @ effects.T)[1][:, -1] @ effects
    if texts is not None:
        # Levels are ranked by effect. Rare ones go with the unseen, or trees would split on their rows' own labels.
        common = (counts >= min(10, len(basis.left) // 50 + 1)) | (np.arange(basis.size) == len(texts))
        quantile = np.zeros(basis.size)
        quantile[common] = np.argsort(np.argsort(main[common], kind="stable")) / max(common.sum() - 1, 1)
        quantile[~common] = quantile[-1]
        scaled, bins = quantile, FIRST_BIN + (LAST_BIN - FIRST_BIN) * quantile
    else:
        quantile, scaled = np.linspace(0, 1, len(knots)), (knots - knots[0]) / (np.ptp(knots) or 1.0)
        # A missing number lies at the median, except that the trees can split it off if the sample has any.
        middle = np.searchsorted(np.cumsum(counts), counts[:-1].sum() / 2)
        quantile, scaled = np.r_[quantile, quantile[middle]], np.r_[scaled, scaled[middle]]
        bins = FIRST_BIN + (LAST_BIN - FIRST_BIN) * quantile
        bins[-1] *= not counts[-1]
    table = np.vstack([quantile, scaled, main, bins, effects]).round(7)
    return Curve(knots, None if texts is None else tuple(texts), table)
