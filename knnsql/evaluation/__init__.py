"""Splits, scores, calibration and what a model chooses from its examples: k, weights and significance."""
