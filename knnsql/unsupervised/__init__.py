"""Jobs that need no label: clusters, outliers and imputation."""
