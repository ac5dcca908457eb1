"""Coordinates as points in space, where neither a pole nor the date line is special."""

import numpy as np
from numpy.typing import ArrayLike

from zipfact.models.core.cells import Floats

EARTH_RADIUS_KM = 6371.0


def points_at(degrees: ArrayLike) -> Floats:
    """From latitudes and longitudes, shape (n, 2), to km from the centre of the Earth, shape (n, 3)."""
    lat, lon = np.radians(np.asarray(degrees, dtype=float)).T
    directions: Floats = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1)
    return EARTH_RADIUS_KM * directions
