"""The knn_models table, fitting, loading examples, and reading and writing files."""
