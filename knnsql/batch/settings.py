"""What a user may say about a scoring job."""

from dataclasses import dataclass

from knnsql.errors import Error
from knnsql.options import checked_call_k, checked_coverage
from knnsql.store.files import ReadOptions


@dataclass
class Settings:
    """All that decides what an output holds, besides its input and the model."""

    k: int | str | None
    proba: bool
    neighbors: bool
    prefix: str
    max_unscored: float
    reading: ReadOptions
    coverage: float | None = None

    def __post_init__(self) -> None:
        self.k, self.coverage = checked_call_k(self.k), checked_coverage(self.coverage)
        if not 0 <= self.max_unscored <= 1:
            raise Error(f"--max-unscored is {self.max_unscored}, but it must be a fraction from 0 to 1, such as 0.05.")
