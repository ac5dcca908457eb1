"""The hierarchy of tags that an NNM fit implies (Stark, section 4)."""

import warnings
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from zipfact.counts.ids import printable
from zipfact.errors import InputError, InputWarning, require_between, require_whole
from zipfact.inference.fit import Fit
from zipfact.serving.user_types import Tags, Types

EPSILON = 1 / 3
MAX_TAGS = 50
_LARGEST_GRAPH = 500


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TagHierarchy:
    """Tags in the order of inclusion. Printing it shows a tree.

    Attributes:
        graph: a networkx DiGraph with an edge from each node to those directly included in it. Tags that are equal or
            include one another share a node, named "A | B". Every node has the attribute tags.
        vectors: for each tag and type, the chance that the type likes a random item with the tag.
        items: how many rated items have each tag.
    """

    graph: Any
    vectors: pd.DataFrame
    items: pd.Series
    epsilon: float

    @property
    def roots(self) -> list[str]:
        """The nodes that no other includes."""
        return [node for node, parents in self.graph.in_degree if not parents]

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON."""
        tags = {tag: {"items": int(self.items[tag]), "vector": row.tolist()} for tag, row in self.vectors.iterrows()}
        nodes = {node: list(members) for node, members in self.graph.nodes(data="tags")}
        edges = [list(edge) for edge in self.graph.edges]
        return {"epsilon": self.epsilon, "tags": tags, "nodes": nodes, "roots": self.roots, "edges": edges}

    def plot(self) -> Any:
        """A matplotlib Figure with the roots on the left. Keep it with `savefig`."""
        from zipfact.serving.hierarchy_picture import picture

        return picture(self.graph, f"Each tag includes those that it points to (ε = {self.epsilon:.3g})")

    def __repr__(self) -> str:
        lines, shown = [], set()

        def write(node: str, lead: str, indent: str) -> None:
            children, repeated = list(self.graph[node]), node in shown
            shown.add(node)
            lines.append(lead + printable(node) + " (see above)" * (repeated and bool(children)))
            for child in () if repeated else children:
                branch, below = ("└── ", "    ") if child == children[-1] else ("├── ", "│   ")
                write(child, indent + branch, indent + below)

        for root in self.roots:
            write(root, "", "")
        return "\n".join([*lines, *self._advice()])

    def _advice(self) -> list[str]:
        if self.graph.number_of_edges() or len(self.vectors) == 1:
            return []
        if len(self.graph) == 1:
            return ["", "These tags are equal, or all include one another. A smaller epsilon may part them."]
        return ["", "No tag includes another. A larger epsilon asks less of an inclusion."]


def tag_hierarchy(fit: Fit, *, epsilon: float = EPSILON, max_tags: int = MAX_TAGS) -> TagHierarchy:
    """Order the tags of an NNM fit: one includes another if the types that like the other also like it.

    Args:
        epsilon: tag g' includes g if E_g·E_g' ≥ (1 − epsilon) Σ E_g. From 0 to 1; more gives more inclusions.
        max_tags: keep only this many, those on the most items.
    """
    tags = Tags.of(fit, Types.of(fit))
    require_whole("max_tags", max_tags, most=_LARGEST_GRAPH)
    if tags.names.empty:
        raise InputError(
            "No rated item has a tag. Fit with an items table (--items) whose column tags joins each item's tags by |."
        )
    kept = np.sort(np.argsort(-tags.items, kind="stable")[:max_tags])
    if len(kept) < len(tags.names):
        message = f"Kept the {max_tags} commonest of {len(tags.names):,} tags. Set --max-tags (max_tags=) for more."
        warnings.warn(message, InputWarning, stacklevel=2)
    names = tags.names[kept].rename("tag")
    vectors = pd.DataFrame(tags.vectors[kept], index=names).rename_axis(columns="type")
    items = pd.Series(tags.items[kept], index=names, name="items")
    return TagHierarchy(graph=inclusion_graph(vectors, epsilon), vectors=vectors, items=items, epsilon=float(epsilon))


def inclusion_graph(vectors: pd.DataFrame, epsilon: float) -> Any:
    """ε-inclusion may have cycles and need not be transitive: cycles are merged, and then implied edges dropped."""
    if epsilon not in (0, 1):
        require_between("epsilon, unless it is 0 or 1,", epsilon, high=1)
    values = vectors.to_numpy()
    includes = values @ values.T >= (1 - epsilon) * values.sum(axis=1) - 1e-12  # row includes column
    # A vector far from 0 and 1 does not include even itself, so equal tags would otherwise stand apart.
    equal = np.array([np.abs(values - row).max(axis=1) < 1e-9 for row in values])
    merged = nx.condensation(nx.from_numpy_array(includes | equal, create_using=nx.DiGraph))
    tags = {node: tuple(vectors.index[sorted(members)]) for node, members in merged.nodes(data="members")}
    name = {node: " | ".join(members) for node, members in tags.items()}  # no tag holds a |
    graph = nx.DiGraph()
    graph.add_nodes_from((name[node], {"tags": tags[node]}) for node in sorted(name, key=name.__getitem__))
    graph.add_edges_from(sorted((name[parent], name[child]) for parent, child in nx.transitive_reduction(merged).edges))
    return graph
