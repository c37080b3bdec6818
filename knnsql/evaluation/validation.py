"""A validation says which rows are held out, and which examples predict them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from knnsql.errors import Error, counted
from knnsql.evaluation import splits
from knnsql.evaluation.copies import copy_groups
from knnsql.evaluation.external import TestSet, labelled
from knnsql.evaluation.leave_one_out import HeldOut, Request, leave_one_out, predict_held_out, representatives
from knnsql.evaluation.method import Method
from knnsql.model.definition import Definition
from knnsql.model.model import Model
from knnsql.model.predictors import Batch
from knnsql.neighbors.columns import DAY, is_dated
from knnsql.neighbors.entries import Groups
from knnsql.neighbors.ids import Ids
from knnsql.parallel import Workers
from knnsql.search.neighbors import ALL

# A model with a horizon is judged on this many blocks of time.
JUDGED_BLOCKS = 8

# Makes a model's choices again, from its own examples. It is `autotune.chosen_again`, which itself runs validations.
type Chooser = Callable[[Model, Workers], Model]


class NothingToJudge(Error):
    """No held-out row got a prediction."""


class Split(NamedTuple):
    held_out: np.ndarray
    trains: np.ndarray | None = None  # by default all the other examples

    def training(self, examples: int) -> np.ndarray:
        return np.delete(np.arange(examples), self.held_out) if self.trains is None else self.trains


def has_time_order(model: Model) -> bool:
    """Whether the model has `order_by`, and some of its examples are earlier than others."""
    if not model.options.order_by:
        return False
    times = model.times(model.options.order_by)
    return len(known := times[np.isfinite(times)]) > 1 and bool(np.ptp(known))


def last_blocks(model: Model, count: int) -> np.ndarray:
    """The times at which the last blocks of a model with a time order begin. Each is as long as its horizon."""
    name, horizon = model.options.order_by or "", model.options.horizon
    unit = DAY if is_dated(model.column(name).type) else 1
    return splits.last_blocks(model.times(name), horizon and horizon * unit, count)


@dataclass(frozen=True, eq=False)
class Validation:
    model: Model
    workers: Workers
    method: Method = field(default_factory=Method)
    test: TestSet | None = None
    choose: Chooser | None = None
    most: int | None = None  # leave-one-out and ordered folds judge a sample of this many rows
    advance: Callable[[float], None] = lambda part: None  # told of each part of a run as it is done
    given_splits: list[Split] | None = None
    only: np.ndarray | None = None  # a mask of the held-out rows that a run predicts
    _change: Callable[[Model], Model | None] | None = None
    _chosen: dict[int, Definition] = field(default_factory=dict)  # for each split; copies of a validation share it

    @classmethod
    def for_choices(cls, model: Model, workers: Workers, most: int) -> Validation:
        """The one by which an `auto` is settled: in order of time if the model has one, and otherwise leave-one-out."""
        is_ordered = has_time_order(model) and not model.options.before
        return cls(
            model, workers, Method("kfold", order_by=model.options.order_by) if is_ordered else Method(), most=most
        )

    def __str__(self) -> str:
        has_copies = not self.method.group_by and self.groups.group_of is not None
        return f"{self.method} with copies kept together" if has_copies else str(self.method)

    @property
    def refits(self) -> bool:
        return self.method.name in ("holdout", "kfold")

    def changed(self, change: Callable[[Model], Model | None]) -> Validation | None:
        """The same validation of models that are changed once they are trained. None if the change is impossible."""
        if (model := change(self.model)) is None:
            return None
        return replace(self, _change=change) if self.refits else replace(self, model=model)

    def choosing(self, choose: Chooser, made: dict[int, Definition] | None = None) -> Validation:
        """The same validation, whose training parts make their choices in another way, and keep them in `made`."""
        return replace(self, choose=choose, _chosen={} if made is None else made)

    def portion(self, share: float) -> Validation:
        """The same validation, whose run is only this share of the work in hand."""
        return replace(self, advance=lambda part: self.advance(part * share))

    @property
    def has_classes(self) -> bool:
        return self.model.has_classes

    @cached_property
    def classes(self) -> list[str]:
        return self.model.labels.texts.to_pylist() + (self.test.unseen if self.test else [])

    @property
    def class_count(self) -> int:
        """0 in regression."""
        return len(self.classes) if self.has_classes else 0

    @cached_property
    def outcome(self) -> np.ndarray:
        """The true class or value of each row that a block may name."""
        return self.test.outcome if self.test else self.model.outcomes

    @property
    def row_weights(self) -> np.ndarray | None:
        return self.test.weights if self.test else self.model.examples.weights

    def source_rows(self, rows: np.ndarray) -> np.ndarray:
        """Where these rows are in the test source or the examples' table."""
        return rows if self.test else self.model.examples.table_rows(rows)

    @property
    def source_size(self) -> int:
        return len(self.outcome if self.test else self.model.rows)

    @cached_property
    def groups(self) -> Groups:
        """The examples that are held out together: those of `group_by`, or else copies."""
        if (name := self.method.group_by) is None:
            return Groups(None if self.test else copy_groups(self.model))
        if pa.types.is_nested(self.model.column(name).type):
            raise Error(f"group_by is {name!r}, which is a list feature. Name a column of single values.")
        return self.model.cached(("groups", name), lambda: Ids(self.model.column(name)).groups)

    @cached_property
    def splits(self) -> list[Split]:
        method, outcome, group_of = self.method, self.outcome, self.groups.group_of
        if self.given_splits:
            return self.given_splits
        if not self.refits:
            weights = self.row_weights
            return [Split(np.flatnonzero(labelled(outcome) & (True if weights is None else weights > 0)))]
        if method.order_by:
            shares = [method.train_fraction] if method.name == "holdout" else np.arange(1, method.folds) / method.folds
            times = self.model.times(method.order_by)
            cuts = last_blocks(self.model, JUDGED_BLOCKS) if method.by_horizon else splits.cuts_at(times, shares)
            pairs = splits.in_order(times, group_of, cuts)
            step = -(-len(times) // (self.most or len(times)))
            return [Split(held_out[::step], earlier) for held_out, earlier in pairs]
        if method.name == "kfold":
            return list(map(Split, splits.folds(outcome, group_of, method.folds, method.seed)))
        return [Split(splits.holdout(outcome, group_of, method.train_fraction, method.seed))]

    def training_parts(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray | slice, np.ndarray | slice]]:
        """For each split, which of these held-out rows are in it, and the examples that it was trained on."""
        if not self.refits:
            yield slice(None), slice(None)
            return
        for split in self.splits:
            yield np.isin(rows, split.held_out), split.training(len(self.outcome))

    def unscored(self, scored: int) -> int:
        """Rows that should have been scored, but have no label or no prediction."""
        trained_on = len(self.splits[0].training(len(self.outcome))) if self.method.name == "holdout" else 0
        return self.source_size - trained_on - scored

    @cached_property
    def largest_k(self) -> int:
        """The fewest examples that any row is judged by, leaving aside `same`, `before` and `within`."""
        examples = len(self.model.examples)
        if self.refits:
            return min(len(split.training(examples)) for split in self.splits)
        if self.test:
            return examples - (self.test.same_row is not None)
        return examples - (1 if self.groups.group_of is None else int(np.bincount(self.groups.group_of).max()))

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        return splits.sample(self.outcome, self.most or len(self.outcome), favour_rare=True)

    def represented(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row that is held out, the row that blocks name in its place, and how many rows it stands for."""
        if self.method.name != "loo":
            rows = np.sort(np.concatenate([split.held_out for split in self.splits]))
            return rows, rows, np.ones(len(rows))
        rows, times = self._sample
        chosen, kind_of = representatives(self.model, rows, self.groups, self.workers)
        return rows, chosen[kind_of], times

    def run[Result](
        self, k: int | None, use: Callable[[HeldOut], Result], next_group: bool = False, reach: int = 0
    ) -> list[Result]:
        """What `use` makes of each block of held-out rows. With no k, each trained model uses its own.

        `next_group` and `reach` ask for neighbours past the k that vote, as in `Predictor.query` and `Batch`.
        """
        total, results = sum(len(split.held_out) for split in self.splits), list[Any]()

        def counting(block: HeldOut) -> Result:
            result = use(block)
            self.advance(block.times.sum() / total)
            return result

        for number, (rows, _) in enumerate(self.splits):
            rows = rows if self.only is None else rows[self.only[rows]]
            if not len(rows) or (model := self.trained(number)) is None:
                continue
            wanted = k or (ALL if model.options.k == "all" else model.options.k)
            size = len(model.examples)
            self._check_k(wanted, min(self.largest_k, size) if k or not self.refits else size)
            request = Request(counting, wanted, self.workers, next_group, reach)
            if self.method.name == "loo":
                rows, times = self._sample
                wanted_rows = slice(None) if self.only is None else self.only[rows]
                results += leave_one_out(model, rows[wanted_rows], times[wanted_rows], self.groups, request)
                continue
            matrix = (self.test or self.model.examples).matrix
            same_row = self.test.same_row if self.test else None
            excluded = None if same_row is None else model.example_at(same_row[rows])
            batch = Batch(matrix.take(rows, axis=0), np.array([wanted]), excluded)
            results += predict_held_out(model, batch, rows, np.ones(len(rows)), request)
        if not results:
            eligible = " and an eligible example" if self.model.definition.has_conditions else ""
            way_out = "a looser same, before or within" if eligible else "missing := 'impute'"
            raise NothingToJudge(
                f"None of the {len(self.outcome):,} rows to judge has both a label and all its numbers{eligible}. "
                f"Give rows that do, or fit with {way_out}."
            )
        return results

    def trained(self, number: int) -> Model | None:
        """The model that judges a split. Whatever the whole model chose from its examples, this one chooses anew."""
        if not self.refits:
            return self.model
        model = self.model.trained_on(self.splits[number].training(len(self.outcome)), self.workers)
        if model.definition.chosen and self.choose:
            if number not in self._chosen:
                self._chosen[number] = self.choose(model, self.workers).definition
            model = model.redefined(self._chosen[number], self.workers)
        return self._change(model) if self._change else model

    def _check_k(self, k: int, usable: int) -> None:
        if k > usable and not self.model.definition.has_conditions:
            raise Error(
                f"k is {k:,}, but under {self} a row is judged by only {counted(usable, 'example')}. "
                + (f"Choose k from 1 to {usable:,}, or add examples." if usable else "Add examples.")
            )
