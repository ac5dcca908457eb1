"""From a `Fit` to answers. Nothing here knows how the fit was made."""
