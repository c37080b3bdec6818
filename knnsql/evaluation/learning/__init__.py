"""Learning the distance of `metric := 'learned'` from labelled rows."""

from knnsql.evaluation.learning.fit import Learned, learn

__all__ = ["Learned", "learn"]
