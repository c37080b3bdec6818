"""What a job counts, so that drift in its inputs shows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Counts:
    """Rows, those with no prediction, and for each feature the values that the examples do not cover."""

    rows: int = 0
    unscored: int = 0
    out_of_range: Counter[str] = field(default_factory=Counter)
    unseen_categories: Counter[str] = field(default_factory=Counter)
    empty_rows: int = 0  # These two are left out by the reader, and so are not among `rows`.
    ragged_rows: int = 0

    def add(self, other: Counts) -> None:
        for name, value in vars(self).items():
            more = getattr(other, name)
            setattr(self, name, value + (Counter(more) if isinstance(value, Counter) else more))

    def as_json(self) -> dict[str, Any]:
        return {name: dict(+value) if isinstance(value, Counter) else value for name, value in vars(self).items()}
