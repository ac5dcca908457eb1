"""Who is whose friend. Each user's attribute "friends" is a JSON list of ids, as they are spelled."""

import json
from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.attributes import side_table, with_listed
from zipfact.counts.cells import read_ids
from zipfact.counts.columns import Table
from zipfact.counts.ids import find, spelled
from zipfact.counts.roles import identified
from zipfact.errors import InputError


def with_friends(attributes: pd.DataFrame, listed: Table) -> pd.DataFrame:
    """The users' attributes with their friends, and with any users who have only friends. Friendship goes both ways."""
    listed, roles = side_table(listed, "user", "friend", needs="friend")
    if roles["user"] == roles["friend"]:
        raise InputError(f"There is no column user in {listed.source}. {listed.sample()} Give one that name.")
    listed = identified(listed, roles["friend"])
    users = with_listed(attributes.index, listed, roles, "user")
    ends = []
    for role in ("user", "friend"):
        codes, ids = read_ids(listed, roles[role], role)
        rows = find(users, ids)
        # A friend who is not among these users may be in the fit that they are folded into.
        names = np.array([spelled(users[row] if row >= 0 else id_) for row, id_ in zip(rows, ids, strict=True)], object)
        ends.append((rows[codes], names[codes]))
    (users_rows, users_names), (friends_rows, friends_names) = ends
    pairs = pd.DataFrame({"row": np.append(users_rows, friends_rows), "friend": np.append(friends_names, users_names)})
    pairs = pairs[np.tile(users_rows != friends_rows, 2)].drop_duplicates().sort_values("friend")
    lists = pairs.groupby("row")["friend"].agg(lambda own: json.dumps(own.tolist())).reindex(range(len(users)))
    everyone = attributes.reset_index(drop=True).reindex(range(len(users)))
    return everyone.assign(friends=lists.astype(object)).set_axis(users)


def friends_of(attributes: pd.DataFrame, rows: NDArray[np.integer], people: Mapping[str, int]) -> sparse.csr_array:
    """For each of these users, their friends among `people` as a vector of length 1. Shape (n_rows, n_people)."""
    cells = attributes["friends"].iloc[rows] if "friends" in attributes else [None] * len(rows)
    lists: list[list[str]] = [json.loads(cell) if isinstance(cell, str) else [] for cell in cells]
    known = [[people[friend] for friend in own if friend in people] for own in lists]
    lengths, columns = np.array([len(own) for own in known], int), np.array([at for own in known for at in own], int)
    starts = np.append(0, np.cumsum(lengths))
    return sparse.csr_array((np.repeat(lengths, lengths) ** -0.5, columns, starts), (len(rows), len(people)))
