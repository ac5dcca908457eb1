"""What every model is written with: its base class, the namespace, cells, likelihoods and simulation."""
