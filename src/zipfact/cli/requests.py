"""The files and flags that say whom a list is for, and what may be on it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from zipfact.cli.inputs import opened
from zipfact.cli.options import Opening
from zipfact.counts.attributes import side_table
from zipfact.counts.cells import read_ids, read_labels, read_numbers
from zipfact.counts.columns import Table
from zipfact.counts.table import Counts
from zipfact.errors import InputError

Point = tuple[float, float]


def as_point(text: str) -> Point:
    try:
        lat, lon = map(float, text.split(","))
    except ValueError:
        lat = lon = np.nan
    if np.isnan([lat, lon]).any():
        raise InputError(f"--near takes a latitude and a longitude in degrees, such as 53.8,-1.55, not {text!r}.")
    return lat, lon


def read_users(
    path: Path, opening: Opening, fitted: Counts, region: str | None, near: Point | None, with_points: bool
) -> dict[str, Any]:
    """The arguments users, region and near of `recommend`. The given destination fills the file's blanks."""
    table, roles = _opened(path, opening, fitted, "user", "region", "lat", "lon")
    asked: dict[str, Any] = {"users": _ids(table, roles, "user"), "region": region, "near": near}
    if "region" in roles:
        asked["region"] = [name or region for name in read_labels(table, roles["region"])]
    if with_points and {"lat", "lon"} <= roles.keys():
        points = np.column_stack([read_numbers(table, roles[name], optional=True) for name in ("lat", "lon")])
        blank = np.isnan(points)
        if (halves := blank[:, 0] != blank[:, 1]).any():
            raise InputError(f"There is only one of lat and lon in {table.row(halves.argmax())}. Give both or neither.")
        asked["near"] = [
            near if nowhere else point for point, nowhere in zip(points.tolist(), blank[:, 0], strict=True)
        ]
    return asked


def read_pool(path: Path, opening: Opening, fitted: Counts) -> pd.Index:
    return _ids(*_opened(path, opening, fitted, "item"), "item")


def read_block(path: Path, opening: Opening, fitted: Counts) -> dict[str | None, list[str]]:
    """Each user's blocked items. Under None are those of rows with no user, which hold for everyone."""
    table, roles = _opened(path, opening, fitted, "item", "user")
    if table.frame.shape[1] > 1 and not table.named("item") and roles["item"] != fitted.columns.get("item"):
        raise InputError(f"There is no column item in {path}. Give it the header item, or user,item.")
    items, blocked = _ids(table, roles, "item"), defaultdict(list)
    users = read_labels(table, roles["user"]) if "user" in roles else [""] * len(items)
    for user, item in zip(users, items, strict=True):
        blocked[user or None].append(item)
    return blocked


def _opened(path: Path, opening: Opening, fitted: Counts, side: str, *wanted: str) -> tuple[Table, dict[str, Any]]:
    """A table and its columns, which go by their usual names, and those of ids also as in the fitted table."""
    as_fitted: dict[str, Any] = {role: fitted.columns.get(role) for role in {"user", "item"} & {side, *wanted}}
    table = opened(path, opening, *as_fitted.values())
    return side_table(table, side, *wanted, **{role: name for role, name in as_fitted.items() if name in table.frame})


def _ids(table: Table, roles: dict[str, Any], what: str) -> pd.Index:
    codes, ids = read_ids(table, roles[what], what)
    return ids[codes]
