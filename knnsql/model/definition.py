"""What is stored about a model: where its examples are, its features, its options and what it learned."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from knnsql.learned.metric import Learned
from knnsql.neighbors.features import Condition, Feature
from knnsql.neighbors.metrics import METRIC_CLASSES, Metric
from knnsql.options import Options


def metric_class(name: str, is_registered: bool) -> type[Metric]:
    """A registered metric is given the scaled points as they are."""
    if is_registered:
        return Metric
    return Learned if name == "learned" else METRIC_CLASSES[name]


class Table(NamedTuple):
    catalog: str
    schema: str
    name: str


@dataclass(frozen=True)
class Definition:
    """Every `auto` in the options is settled, except `missing`, which each feature settles, and `scale`."""

    name: str
    table: Table
    features: tuple[Feature, ...]
    options: Options
    conditions: tuple[Feature, ...] = ()  # the columns of `same`, and then that of `before`
    chosen: tuple[str, ...] = ()  # the options that were chosen from the examples: k, weights, significance, metric
    learned: str | None = None  # the learned distance, as JSON
    learned_from: int | None = None  # how many examples there were then
    registered_metric: bool = False
    trims_labels: bool = True  # whether text labels that differ only in their spaces are one class
    frozen_digest: str | None = None  # of a frozen model's examples

    @cached_property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def inputs(self) -> tuple[Feature, ...]:
        """What a query must give, in the order of the matrix. A column may be both a feature and a condition."""
        return *self.features, *(Condition(**vars(condition)) for condition in self.conditions)

    @cached_property
    def input_names(self) -> list[str]:
        return [feature.name for feature in self.inputs]

    @cached_property
    def columns(self) -> list[str]:
        """Every column that the model reads, once each."""
        return list(dict.fromkeys([*self.input_names, *self.other_columns]))

    @property
    def other_columns(self) -> list[str]:
        """Those that are read beside the inputs."""
        options = self.options
        return [name for name in (options.label, options.id, options.row_weights, options.order_by) if name]

    @property
    def has_classes(self) -> bool:
        return self.options.task == "classify"

    @property
    def has_conditions(self) -> bool:
        """Whether a query may have fewer than k eligible examples."""
        return bool(self.conditions) or self.options.within is not None

    def with_options(self, **changes: Any) -> Definition:
        return replace(self, options=replace(self.options, **changes))
