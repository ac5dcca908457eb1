"""SVI and NUTS on a model's program, in NumPyro and in Pyro. Import these on first use: they are slow to load."""
