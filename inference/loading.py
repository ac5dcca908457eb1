"""`load`: from a file to a `Fit`, with none of the code that fits one."""

from typing import TYPE_CHECKING

from zipfact.counts.withheld import History
from zipfact.inference.fit import Fit
from zipfact.inference.storage.archive import File
from zipfact.inference.storage.saving import read_fit, with_history
from zipfact.models.core.base import Model

if TYPE_CHECKING:
    from zipfact.inference.custom.model import Custom


def load(path: File, *, model: "Model | type[Model] | Custom | None" = None, history: History = "all") -> Fit:
    """Open a saved fit, or the fit so far in a checkpoint. Nothing in the file is run.

    Args:
        path: the file, or a binary file object. One that is damaged, foreign or from a newer release is refused.
        model: for a model from outside the zoo, its class or an instance. Settings come from the file, except those
            that are objects, such as an exposure model of your own: these need the instance. For a program, its
            `Custom`, which is run once on the data in the file.
        history: how much of the counts to keep, as for `Fit.save`.
    """
    return Fit(**vars(with_history(read_fit(path, model), history)))
