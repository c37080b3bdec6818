"""Kernels as machine code: compiled by numba, kept in files, and run without numba."""
