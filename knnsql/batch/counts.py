"""What a job counts, so that drift in its inputs shows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from knnsql.evaluation.drift import DriftCounts
from knnsql.notices import RowWarnings


@dataclass
class Counts:
    """Rows, those with no prediction, and for each feature the values that the examples do not cover."""

    rows: int = 0
    unscored: int = 0
    out_of_range: Counter[str] = field(default_factory=Counter)
    unseen_categories: Counter[str] = field(default_factory=Counter)
    empty_rows: int = 0  # These two are left out by the reader, and so are not among `rows`.
    ragged_rows: int = 0
    warnings: RowWarnings = field(default_factory=RowWarnings)
    drift: DriftCounts = field(default_factory=DriftCounts)

    def add(self, other: Counts) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value + getattr(other, name))

    def as_json(self) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if name not in ("warnings", "drift")}
        return {name: dict(+value) if isinstance(value, Counter) else value for name, value in counts.items()}
