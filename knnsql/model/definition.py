"""What is stored about a model: where its examples are, its features and its options."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from knnsql.options import Options


class Table(NamedTuple):
    catalog: str
    schema: str
    name: str


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["number", "date", "category"]
    length: int | None = None  # of a list column
    scale: str = "none"

    @property
    def width(self) -> int:
        return self.length or 1


@dataclass(frozen=True)
class Definition:
    """Every `auto` in the options is settled, except `scale`, which each feature settles for itself."""

    name: str
    table: Table
    features: tuple[Feature, ...]
    options: Options

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def columns(self) -> list[str]:
        """Every column that the model reads, once each."""
        return list(dict.fromkeys([*self.feature_names, self.options.label, *filter(None, [self.options.id])]))
