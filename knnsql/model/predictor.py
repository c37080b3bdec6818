"""Examples made searchable, and the one way from a matrix of queries through search to the vote."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
import pyarrow as pa

from knnsql.model import vote
from knnsql.model.ballots import Ballots, UniquePoints, Voters
from knnsql.model.examples import Examples
from knnsql.options import Options
from knnsql.neighbors.arrays import distinct_rows, from_numpy
from knnsql.neighbors.encoding import Encoding
from knnsql.neighbors.scaling import Scaler
from knnsql.parallel import Workers
from knnsql.search.index import Index
from knnsql.search.neighbors import Neighbors
from knnsql.search.space import Metric

Result = TypeVar("Result")
# Who is listed for a query: the voters of a task, its k nearest examples, or those and all that tie with them.
Listing = Literal["classify", "regress", "nearest", "tied"]

# Queries in one piece of a large batch: small enough that threads finish together.
PIECE = 8192


class Predictor:
    def __init__(
        self, encoding: Encoding, options: Options, examples: Examples, metric: Metric | None, workers: Workers
    ) -> None:
        """`examples` must not be empty. Under cosine, those that are zero vectors are left out, and may leave none."""
        self.encoding, self.options, self.metric, self.rules = encoding, options, metric, vote.Rules.of(options)
        self.geometry = Scaler(encoding, options, examples.matrix, workers)
        points = self.geometry.place(examples.matrix)
        shrink = self.geometry.shrink(points, workers)
        if shrink is not None and not shrink.all():
            rows = np.flatnonzero(shrink)
            examples = examples.take(rows, same_classes=examples.given_classes is not None)
            points, shrink = points[rows], shrink[rows]
        self.examples = examples
        if len(examples):
            self.places = UniquePoints(points)
            if self.places.point_of is not None:
                shrink = self.geometry.shrink(self.places.points, workers)
            self.index = Index(self.geometry.space(self.places.points, self.places.counts, shrink), metric)
        # Whether queries have been having very many voters, so that it pays to answer equal ones once.
        self.crowded = True

    def with_vote(self, options: Options) -> "Predictor":
        """The same index under options that change only the vote."""
        other = copy.copy(self)
        other.options, other.rules = options, vote.Rules.of(options)
        for derived in ("class_weights", "_class_ballots", "_value_ballots"):
            vars(other).pop(derived, None)
        return other

    @cached_property
    def class_weights(self) -> np.ndarray:
        return self.examples.class_weights(self.options.class_weights)

    @cached_property
    def _class_ballots(self) -> Ballots:
        if self.rules.ties == vote.FIRST:
            return Ballots.by_row(self.places, self.examples.codes)
        return Ballots.by_class(self.places, self.examples.codes, len(self.examples.classes))

    @cached_property
    def _value_ballots(self) -> Ballots:
        if self.rules.ties == vote.FIRST or self.rules.median:
            return Ballots.by_row(self.places, self.examples.values, self.rules.ties == vote.FIRST)
        return Ballots.by_mean(self.places, self.examples.values)

    @cached_property
    def _row_ballots(self) -> Ballots:
        return Ballots.by_row(self.places, np.empty(0))

    def ballots(self, listing: Listing) -> Ballots:
        if listing == "classify":
            return self._class_ballots
        return self._value_ballots if listing == "regress" else self._row_ballots

    def tally(self, task: str, voters: Voters, ks: np.ndarray) -> vote.Tally:
        if task == "classify":
            return vote.classify(voters, ks, self.rules, self.class_weights)
        return vote.regress(voters, ks, self.rules)

    def queries(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows that can be answered, ready for search, and which those are (None for all)."""
        incomplete = self.encoding.missing(matrix)
        complete = None if incomplete is None or self.options.missing == "impute" else ~incomplete
        queries = self.geometry.place(matrix if complete is None else matrix[complete])
        if self.geometry.cosine:
            shrink = self.geometry.shrink(queries, Workers())
            assert shrink is not None
            queries = queries * shrink[:, None]
            if not shrink.all():
                complete = np.ones(len(matrix), bool) if complete is None else complete
                complete[complete] = shrink > 0
                queries = queries[shrink > 0]
        return np.require(queries, np.float64, ["C", "W"]), complete

    def search(
        self, queries: np.ndarray, k: int, use: Callable[[slice, Neighbors], Result], workers: Workers
    ) -> list[Result]:
        """Search on all free threads, and return what `use` makes of each block of neighbours, in order."""

        def piece(rows: slice) -> list[Result]:
            blocks = self.index.search(queries[rows], k, workers)
            return [use(slice(rows.start + some.start, rows.start + some.stop), found) for some, found in blocks]

        pieces = workers.spans(len(queries), self.index.prepare(len(queries), workers), PIECE)
        return [result for results in workers.map(piece, pieces) for result in results]

    def answer(
        self,
        matrix: np.ndarray,
        ks: np.ndarray,
        listing: Listing,
        result: Callable[[Voters, np.ndarray], pa.Array],
        kind: pa.DataType,
        workers: Workers,
    ) -> pa.Array:
        """`result` for each row of a matrix, or NULL where a number is missing or k is 0.

        `ks` is int64, one for each row or one for all. `result` gets a block of voters with its ks.
        """
        queries, complete = self.queries(matrix)
        if len(ks) > 1:
            wanted = ks > 0
            queries = queries[wanted if complete is None else wanted[complete]]
            complete = wanted if complete is None else wanted & complete
            ks = ks[complete]
        if not len(queries) or not ks[0]:
            return pa.nulls(len(matrix), kind)
        place = None
        if self.crowded and len(ks) == 1 and len(queries) > 1:
            queries, place = distinct_rows(queries)

        ballots, k, listed = self.ballots(listing), int(ks.max() if len(ks) > 1 else ks[0]), []
        most = k if ballots.in_row_order and listing != "tied" else None

        def use(rows: slice, found: Neighbors) -> list[pa.Array]:
            results = []
            for some, voters in ballots.voters(found, most):
                listed.append(len(voters.distance))
                results.append(result(voters, ks if len(ks) == 1 else ks[rows][some]))
            return results

        blocks = [block for blocks in self.search(queries, k, use, workers) for block in blocks]
        answers = blocks[0] if len(blocks) == 1 else pa.concat_arrays(blocks)
        self.crowded = sum(listed) > (64 + 4 * k) * len(queries) or 2 * len(queries) < len(matrix)
        if complete is not None:
            among_complete = np.maximum(np.cumsum(complete) - 1, 0)
            place = among_complete if place is None else place[among_complete]
        return answers if place is None else answers.take(from_numpy(place, complete))
