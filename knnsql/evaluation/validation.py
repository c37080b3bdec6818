"""A trial says which rows are judged, and by which examples: leave-one-out, holdout, k-fold or a test source."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, listed
from knnsql.evaluation import cautions, splits
from knnsql.evaluation.leave_one_out import Block, Leaving, Result, strangers
from knnsql.model.definition import Feature
from knnsql.model.model import Model
from knnsql.options import MAX_MAGNITUDE, number, one_of
from knnsql.model.predictor import Predictor
from knnsql.neighbors.arrays import flags, view
from knnsql.neighbors.columns import category_key, is_number, numbers
from knnsql.parallel import Workers


def _whole(name: str, value: Any, least: int) -> int:
    if number(name, value) % 1 or float(value) < least:
        raise Error(f"{name} is {value}, but it must be a whole number, {least} or more.")
    return int(float(value))


class Method(NamedTuple):
    name: str = "loo"
    train_fraction: float = 0.7
    folds: int = 5
    seed: int = 0

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Method":
        """From a user's arguments, where None is one not given. `folds` or `train_fraction` implies its method."""
        given = {name: value for name, value in given.items() if value is not None}
        owners = {"test": "test", "folds": "kfold", "train_fraction": "holdout"}
        implied = next((method for argument, method in owners.items() if argument in given), "loo")
        name = one_of("loo", "holdout", "kfold", "test")("method", given.get("method", implied))
        if name == "loo" and "test" in given:
            name = "test"
        for argument, method in owners.items():
            if argument in given and name != method:
                raise Error(f"{argument} goes with the method {method!r}, but the method is {name!r}. Leave one out.")
        if name == "test" and "test" not in given:
            raise Error("The method 'test' needs labelled rows. Name them, as in test := 'recent' or --test FILE.")
        if name == "test" and "group_by" in given:
            raise Error("group_by divides the model's own examples, so it cannot go with a test source. Leave one out.")
        given = cls._field_defaults | given
        fraction = number("train_fraction", given["train_fraction"])
        if not 0 < fraction < 1:
            raise Error(f"train_fraction is {fraction:g}, but it must lie between 0 and 1, as 0.7 does.")
        return cls(name, fraction, _whole("folds", given["folds"], 2), _whole("seed", given["seed"], 0))

    def __str__(self) -> str:
        return {
            "loo": "leave-one-out",
            "holdout": f"a holdout of {1 - self.train_fraction:.0%}",
            "kfold": f"{self.folds}-fold cross-validation",
            "test": "a separate test set",
        }[self.name]


class Test(NamedTuple):
    """Labelled rows. An outcome is -1 or NaN where there is no label; classes that no example has come last."""

    matrix: np.ndarray
    outcome: np.ndarray
    unseen: list[str]

    @classmethod
    def of(cls, model: Model, matrix: np.ndarray, label: pa.Array) -> "Test":
        """For classes, `label` is text. Classes and categories that no example has get a warning."""
        cautions.unseen_categories(model, matrix)
        if model.options.task == "regress":
            values = numbers(label, Feature(model.options.label, "number")).astype(np.float64)
            values[~np.isfinite(values)] = np.nan
            if (np.abs(values) > MAX_MAGNITUDE).any():
                raise Error(f"The test source has a label over {MAX_MAGNITUDE:g} in size. Make such values NULL.")
            return cls(matrix, values, [])
        texts, encoded = model.examples.class_texts.to_pylist(), label.dictionary_encode(null_encoding="encode")
        kind = model.examples.classes.type
        known = {_key(text, kind): code for code, text in enumerate(texts)} | {t: c for c, t in enumerate(texts)}
        codes, unseen = [], list[str]()
        for text in encoded.dictionary.to_pylist():
            key = text if text is None or text in known else _key(text, kind)
            if key is not None and key not in known:
                known[key] = len(texts) + len(unseen)
                unseen.append(key)
            codes.append(-1 if key is None else known[key])
        if unseen and not any(0 <= code < len(texts) for code in codes):
            raise Error(
                f"The test source has the labels {listed(unseen)}, but the model's classes are {listed(texts)}. "
                f"Write {model.options.label!r} the same way in both."
            )
        outcome = np.array(codes, np.int32)[view(encoded.indices)]
        if unseen and (complete := model.predictor.queries(matrix)[1]) is not None:
            # A class that only unscored rows have must not count as one.
            answered = np.full_like(outcome, -1)
            answered[complete] = outcome[complete]
            outcome, new = answered, answered >= len(texts)
            kept, place = np.unique(outcome[new], return_inverse=True)
            outcome[new], unseen = len(texts) + place, [unseen[code - len(texts)] for code in kept]
        cautions.unseen_classes(texts, unseen, outcome)
        return cls(matrix, outcome, unseen)


def _key(text: str, kind: pa.DataType) -> str | None:
    """What a label is known by among classes of this type, so that 1.0 is the class 1."""
    if not is_number(kind) or text.lstrip("-").isdigit():
        return category_key(text)
    try:
        if pa.types.is_integer(kind) and float(text) % 1 > 0:
            raise ValueError
        return category_key(float(text))
    except ValueError:
        raise Error(
            f"The test source has the label {text!r}, but the model's classes are "
            f"{'whole ' * pa.types.is_integer(kind)}numbers. Correct it, or make it NULL."
        ) from None


def group_numbers(model: Model) -> np.ndarray:
    """A number from 0 for each example's group, given a model whose ids are the groups. Each NULL is a group."""
    assert model.ids is not None
    if pa.types.is_nested(model.ids.type):
        raise Error(f"group_by is {model.options.id!r}, which is a list feature. Name a column of single values.")
    ids = model.ids.dictionary_decode() if pa.types.is_dictionary(model.ids.type) else model.ids
    codes = view(ids.dictionary_encode(null_encoding="encode").indices)
    codes = np.where(flags(ids.is_valid()), codes, -1 - np.arange(len(ids)))
    return np.unique(codes[model.examples.table_rows(np.arange(len(model.examples)))], return_inverse=True)[1]


@dataclass(frozen=True, eq=False)
class Validation:
    model: Model
    workers: Workers
    method: Method = field(default_factory=Method)
    test: Test | None = None
    groups: np.ndarray | None = None
    most: int | None = None  # leave-one-out judges a sample of this many rows, by all the examples
    advance: Callable[[float], None] = lambda part: None  # told of each part of a run as it is done

    def __str__(self) -> str:
        if self.groups is None:
            return str(self.method)
        share = " of the groups" * (self.method.name == "holdout")
        return f"{self.method}{share} with each {self.model.options.id!r} kept together"

    def of(self, model: Model) -> "Validation":
        """The same trial of the same examples under other options."""
        groups = self.groups
        if groups is not None and len(model.examples) != len(groups):  # cosine leaves out zero vectors
            groups = group_numbers(model)
        return replace(self, model=model, groups=groups)

    def portion(self, share: float) -> "Validation":
        """The same trial, whose run is only this share of the work in hand."""
        return replace(self, advance=lambda part: self.advance(part * share))

    def warn_of_copies(self) -> None:
        """Rows can meet their own copies unless they come from a test source, or groups keep them together."""
        if self.test is None and self.groups is None:
            cautions.copies(self.model)

    @property
    def has_classes(self) -> bool:
        return self.model.options.task == "classify"

    @cached_property
    def classes(self) -> list[str]:
        return self.model.examples.class_texts.to_pylist() + (self.test.unseen if self.test else [])

    @cached_property
    def outcome(self) -> np.ndarray:
        """The true class or value of each row that a block may name."""
        return self.test.outcome if self.test else splits.outcomes(self.model)

    @cached_property
    def _parts(self) -> list[np.ndarray]:
        """The rows that are judged, in the parts that are held out together."""
        method, outcome = self.method, self.outcome
        if method.name == "kfold":
            return splits.folds(outcome, self.groups, method.folds, method.seed)
        if method.name == "holdout":
            return [splits.holdout(outcome, self.groups, method.train_fraction, method.seed)]
        return [np.flatnonzero(outcome >= 0 if self.has_classes else ~np.isnan(outcome))]

    def training_outcomes(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
        """For each part, which of these judged rows are in it, and the outcomes that it was trained on."""
        known = splits.outcomes(self.model)
        if self.method.name in ("loo", "test"):
            yield slice(None), known
            return
        for part in self._parts:
            yield np.isin(rows, part), np.delete(known, part)

    def unscored(self, scored: int) -> int:
        """Rows with no label or no prediction."""
        if self.test:
            return len(self.outcome) - scored
        return self.model.table_size - len(self.outcome) + sum(map(len, self._parts)) - scored

    @cached_property
    def largest_k(self) -> int:
        """The fewest examples that any row is judged by."""
        if self.method.name == "loo":
            return len(self.outcome) - (1 if self.groups is None else int(np.bincount(self.groups).max()))
        return len(self.model.examples) - (0 if self.test else max(map(len, self._parts)))

    def run(self, k: int, use: Callable[[Block], Result]) -> list[Result]:
        """What `use` makes of each block of judged rows, whose voters serve any k up to this one."""
        self._check(k, self.largest_k)
        model, total = self.model, sum(map(len, self._parts))

        def counted(block: Block) -> Result:
            result = use(block)
            self.advance(block.times.sum() / total)
            return result

        results = []
        if self.method.name == "loo":
            rows, times = splits.sample(self.outcome, self.most or total, favour_rare=True)
            results = Leaving(model.predictor, self.groups).judge(rows, times, k, counted, self.workers)
        else:
            matrix = self.test.matrix if self.test else model.examples.matrix
            for rows in self._parts:
                predictor = model.predictor if self.test else self._without(rows, k)
                results += strangers(predictor, matrix, rows, np.ones(len(rows)), k, counted, self.workers)
        if not results:
            raise Error(
                f"None of the {len(self.outcome):,} rows to judge has both a label and all its numbers. "
                "Give rows that do, or fit with missing := 'impute'."
            )
        return results

    def _without(self, rows: np.ndarray, k: int) -> Predictor:
        model = self.model
        part = model.examples.take(np.delete(np.arange(len(model.examples)), rows), self.has_classes)
        predictor = Predictor(model.encoding, model.options, part, model.metric, self.workers)
        self._check(k, len(predictor.examples))
        return predictor

    def _check(self, k: int, usable: int) -> None:
        if k > usable:
            raise Error(
                f"k is {k:,}, but under {self} a row is judged by only "
                f"{usable:,} example{'s' * (usable != 1)}. "
                + (f"Choose k from 1 to {usable:,}, or add examples." if usable else "Add examples.")
            )
