"""Tables whose columns have types: pandas, Polars and Arrow frames."""

from typing import Any

import pandas as pd

from zipfact.counts.columns import NAMES, Table, plain


def is_frame(source: object) -> bool:
    """Polars, Arrow and others are known by the interface that they share, so none is imported."""
    is_arrow = hasattr(source, "__arrow_c_stream__") and (hasattr(source, "schema") or hasattr(source, "columns"))
    return isinstance(source, pd.DataFrame) or hasattr(source, "collect_schema") or is_arrow


def frame_table(frame: Any) -> Table:
    """Ids keep their type. `groupby` and `set_index` leave users and items in the index, where they are found too."""
    frame = frame if isinstance(frame, pd.DataFrame) else _as_pandas(frame)
    usual, taken = {*NAMES["user"], *NAMES["item"]}, set(map(plain, frame.columns))
    levels = [name for name in frame.index.names if plain(name) in usual - taken]
    return Table(frame.reset_index(levels) if levels else frame)


def _as_pandas(frame: Any) -> pd.DataFrame:
    import pyarrow

    huge = []
    if hasattr(frame, "collect_schema"):  # Polars, whose integers of 128 bits Arrow lacks
        huge = [name for name, kind in frame.collect_schema().items() if str(kind).endswith("Int128")]
        frame = frame.lazy().cast(dict.fromkeys(huge, str)).collect()
    arrow = pyarrow.table(frame)
    # As floats, long ids would be rounded. Polars' lists of text have no NumPy form, so those go by way of Python.
    nested = [field.name for field in arrow.schema if pyarrow.types.is_nested(field.type)]
    found = arrow.drop_columns(nested).to_pandas(integer_object_nulls=True)
    for name in nested:
        found[name] = pd.Series(arrow[name].to_pylist(), found.index, dtype=object)
    for name in huge:
        found[name] = pd.Series([text and int(text) for text in arrow[name].to_pylist()], dtype=object)
    return found
