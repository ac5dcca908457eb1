"""Whether a fit can be trusted: the checks behind `zipfact.diagnostics`, their plots, and the report."""
