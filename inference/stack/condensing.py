"""A stack's readable member in a file that grows with the data. `_AXES` is part of the file format."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Counts
from zipfact.inference.limits import latent_size, require_memory
from zipfact.inference.posterior.kinds import Fitted, Posterior
from zipfact.inference.protocol import Condenser
from zipfact.inference.updates.regional.condensing import RegionalCondenser
from zipfact.models.core.base import Model
from zipfact.models.regional.model import Regional
from zipfact.models.stack import Stack

# Most entries of a chain's posterior are the prior's, which is the least along this axis.
_AXES = {"user_taste/shape": 0, "user_taste/rate": 0, "item_taste/shape": 1, "item_taste/rate": 0}


class StackCondenser(Condenser):
    @staticmethod
    def condensed(model: Model, counts: Counts, posterior: Posterior) -> Posterior:
        """Its members come condensed from their own fits."""
        return posterior

    @staticmethod
    def shrink(fit: Fitted, arrays: dict[str, NDArray[Any]]) -> list[str]:
        assert isinstance(fit.model, Stack)
        if isinstance(fit.model.lead, Regional):
            return RegionalCondenser.shrink(replace(fit, model=fit.model.lead, affinity=None), arrays)
        names = [f"factors/{name}" for name in _AXES]
        for name, axis in zip(names, _AXES.values(), strict=True):
            values = arrays.pop(name)
            is_other = values != (least := values.min(axis, keepdims=True))
            parts = {"least": least, "others": np.packbits(is_other), "values": values[is_other]}
            arrays |= {f"{name}/{part}": array for part, array in parts.items()}
        return names

    @staticmethod
    def restored(
        model: Model, counts: Counts, manifest: Mapping[str, Any], read: Callable[[str], NDArray[Any]]
    ) -> dict[str, NDArray[Any]]:
        assert isinstance(model, Stack)
        if isinstance(model.lead, Regional):
            return RegionalCondenser.restored(model.lead, counts, manifest, read)
        require_memory(8 * latent_size(model, counts), "This fit", "Open it on a machine with more memory.")
        found, shapes = {}, model.site_shapes(counts)
        for name in manifest["implied"]:
            found[name] = values = np.broadcast_to(read(f"{name}/least"), shapes[name.split("/")[1]]).copy()
            is_other = np.unpackbits(read(f"{name}/others"))[: values.size].reshape(values.shape)
            values[is_other.view(bool)] = read(f"{name}/values")
        return found
