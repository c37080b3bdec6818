"""Arrow rows in, neighbours out: encoding, scaling, unique points and eligibility. No labels and no DuckDB."""
