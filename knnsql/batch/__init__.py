"""The scoring job. `job` decides which outputs to make, and an `executor` makes each, here or on a `cluster`."""
