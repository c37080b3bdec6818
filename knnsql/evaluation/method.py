"""How rows are held out: the arguments that every evaluation function takes, checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from knnsql.errors import Error
from knnsql.model.definition import Definition
from knnsql.notices import warn
from knnsql.options import number, one_of

_IMPLIED = {"test": "test", "folds": "kfold", "train_fraction": "holdout"}


def _integer(name: str, value: Any, least: int) -> int:
    if number(name, value) % 1 or float(value) < least:
        raise Error(f"{name} is {value}, but it must be a whole number, {least} or more.")
    return int(float(value))


class Method(NamedTuple):
    name: str = "loo"
    train_fraction: float = 0.7
    folds: int = 5
    seed: int = 0
    group_by: str | None = None
    order_by: str | None = None
    by_horizon: bool = False  # the folds are the last blocks of time, each as long as the model's horizon

    @classmethod
    def checked(cls, given: Mapping[str, Any], definition: Definition) -> Method:
        """From a user's arguments, where None is one not given. `folds` or `train_fraction` implies its method."""
        given = {name: value for name, value in given.items() if value is not None}
        options = definition.options
        is_ordered = "order_by" in given or (options.order_by and not options.before)
        default = "kfold" if definition.chosen or is_ordered else "loo"
        implied = next((method for argument, method in _IMPLIED.items() if argument in given), default)
        name = one_of("loo", "holdout", "kfold", "test")("method", given.get("method", implied))
        if name == "loo" and "test" in given:
            name = "test"
        for argument, method in _IMPLIED.items():
            if argument in given and name != method:
                raise Error(f"{argument} goes with the method {method!r}, but the method is {name!r}. Leave one out.")
        if name == "test" and "test" not in given:
            raise Error("The method 'test' needs labelled rows. Name them, as in test := 'recent' or --test FILE.")
        for argument in given.keys() & {"group_by", "order_by"}:
            if not isinstance(given[argument], str):
                raise Error(f"{argument} is {given[argument]!r}, but it must be a column's name, in quotes.")
            if name == "test":
                raise Error(
                    f"{argument} divides the model's own examples, so it cannot go with a test source. Leave one out."
                )
        if name == "loo" and "order_by" in given:
            raise Error(
                "order_by goes with a holdout or with folds. For leave-one-out by earlier rows, fit with before."
            )
        if name == "loo" and definition.chosen:
            warn(
                f"Model {definition.name!r} chose its {', '.join(definition.chosen)} from these very examples, so "
                "leave-one-out flatters it. Leave out the method: five folds then choose again on each training part."
            )
        by_horizon = name == "kfold" and "folds" not in given and bool(options.horizon)
        by_horizon &= given.get("order_by", options.order_by) == options.order_by
        given = cls._field_defaults | given
        fraction = number("train_fraction", given["train_fraction"])
        if not 0 < fraction < 1:
            raise Error(f"train_fraction is {fraction:g}, but it must lie between 0 and 1, as 0.7 does.")
        order_by = given["order_by"] or ((options.order_by or options.before) if name in ("holdout", "kfold") else None)
        folds, seed = _integer("folds", given["folds"], 2), _integer("seed", given["seed"], 0)
        return cls(name, fraction, folds, seed, given["group_by"], order_by, by_horizon)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of the examples' table that it reads."""
        return tuple(filter(None, [self.group_by, self.order_by]))

    def __str__(self) -> str:
        text = {
            "loo": "leave-one-out",
            "holdout": f"a holdout of {1 - self.train_fraction:.0%}",
            "kfold": "a backtest of the last horizons" if self.by_horizon else f"{self.folds}-fold cross-validation",
            "test": "a separate test set",
        }[self.name]
        if self.order_by:
            text += f" in order of {self.order_by!r}"
        elif self.group_by and self.name == "holdout":
            text += " of the groups"
        return f"{text} with each {self.group_by!r} kept together" if self.group_by else text
