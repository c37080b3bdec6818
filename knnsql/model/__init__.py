"""Options, Arrow columns to matrices, scaling, the vote and the predictor. No DuckDB."""
