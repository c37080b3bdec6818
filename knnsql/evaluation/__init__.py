"""Splits, scores, calibration and all that a model chooses or learns from its examples."""

DEFAULT_MAX_K = 50
