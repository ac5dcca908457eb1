"""A plain NumPyro or Pyro program, read as a polynomial in sufficient statistics: its ELBO, its updates, its fits."""
