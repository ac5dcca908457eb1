"""The experiments of the first paper, for any data."""
