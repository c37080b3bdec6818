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
    empty_rows: int = 0  # Left out by the reader, and so not among `rows`.

    def add(self, other: "Counts") -> None:
        self.rows += other.rows
        self.unscored += other.unscored
        self.empty_rows += other.empty_rows
        self.out_of_range.update(other.out_of_range)
        self.unseen_categories.update(other.unseen_categories)

    def as_json(self) -> dict[str, Any]:
        return {name: dict(+value) if isinstance(value, Counter) else value for name, value in vars(self).items()}
