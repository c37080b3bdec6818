"""Splits, scores, the choice of k and learnt significance: arrays in, figures out."""
