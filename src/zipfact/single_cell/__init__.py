"""Gene programmes from an AnnData object of counts, written back where scanpy looks for them."""

from zipfact.single_cell.annotating import fit, project
from zipfact.single_cell.batches import BatchHPF
from zipfact.single_cell.choosing import choose_factors

__all__ = ["BatchHPF", "choose_factors", "fit", "project"]
