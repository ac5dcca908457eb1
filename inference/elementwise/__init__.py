"""A plain NumPyro or Pyro program, read as a polynomial in sufficient statistics: slow and exact."""
