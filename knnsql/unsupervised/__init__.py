"""Jobs that need no label: outliers and imputation."""
