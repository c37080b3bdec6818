"""Splits, scores, the choice of k and learnt significance: arrays in, figures out."""

DEFAULT_MAX_K = 50
