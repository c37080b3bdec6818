"""What fit decides from a table: the features, the defaults that depend on the values, and storing the model."""
