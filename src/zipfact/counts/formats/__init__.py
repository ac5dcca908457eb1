"""One file for each format: a function from a `File` to a `Table`, which a line of `sources.FORMATS` names."""
