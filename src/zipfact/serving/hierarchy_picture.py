"""A hierarchy drawn in columns, one for each depth. It goes through no pyplot and changes no setting."""

from typing import Any

import networkx as nx
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from zipfact.counts.ids import printable

_INK, _BORDER, _FILL, _ARROW = "#1c2430", "#2a6fb5", "#eaf2fb", "#8792a2"
_FONT, _LONGEST_LABEL = 10, 28
# In inches, which are also the units of the axes.
_LINE, _PADDING, _ROW_GAP, _COLUMN_GAP, _MARGIN = 0.17, 0.08, 0.12, 1.3, 0.3


def picture(graph: Any, title: str) -> Figure:
    figure = Figure(facecolor="white")
    FigureCanvasAgg(figure)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    plain: dict[str, Any] = {"fontsize": _FONT, "color": _INK, "va": "center", "parse_math": False, "usetex": False}
    labels = {
        node: axes.text(0, 0, "\n".join(printable(tag, _LONGEST_LABEL) for tag in tags), ha="center", **plain)
        for node, tags in graph.nodes(data="tags")
    }
    width = max(label.get_window_extent().width for label in labels.values()) / figure.dpi + 4 * _PADDING
    heights = {node: _LINE * len(tags) + 2 * _PADDING for node, tags in graph.nodes(data="tags")}
    depth, middle, routes = _layout(graph, heights)
    left = {node: column * (width + _COLUMN_GAP) for node, column in depth.items()}

    for node, label in labels.items():
        label.set_position((left[node] + width / 2, middle[node]))
        corner = left[node], middle[node] - heights[node] / 2
        box = FancyBboxPatch(corner, width, heights[node], "round,pad=0,rounding_size=0.06", fc=_FILL, ec=_BORDER)
        axes.add_patch(box)
    for route in routes:
        points = [(left[route[0]] + width, middle[route[0]])]
        for stop in route[1:]:
            bend, y = left[stop] - _COLUMN_GAP / 2, middle[stop]
            points += [(bend, points[-1][1]), (bend, y), (left[stop], y)]
            points += [(left[stop] + width * share, y) for share in (0.3, 0.6, 1) if stop != route[-1]]
        path = Path(points, [Path.MOVETO] + [Path.CURVE4] * (len(points) - 1))
        axes.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=9, color=_ARROW, linewidth=0.8))

    top = max(middle[node] + heights.get(node, 0) / 2 for node in middle)
    heading = axes.text(0, top + _MARGIN, title, fontweight="bold", **plain)
    right = max(max(left.values()) + width, heading.get_window_extent().width / figure.dpi)
    axes.set(xlim=(-_MARGIN, right + _MARGIN), ylim=(-top - _MARGIN, top + 2 * _MARGIN))
    figure.set_size_inches(right + 2 * _MARGIN, 2 * top + 3 * _MARGIN)
    return figure


def _layout(graph: Any, heights: dict[Any, float]) -> tuple[dict[Any, int], dict[Any, float], list[list[Any]]]:
    """Each node's column and height, and the stops of each edge. An edge gets a lane in every column that it passes."""
    depth = {node: column for column, nodes in enumerate(nx.topological_generations(graph)) for node in nodes}
    routed, routes = nx.DiGraph(), []
    routed.add_nodes_from(graph)
    for parent, child in graph.edges:
        # The edges into one node share their lanes.
        lanes = {(child, column): column for column in range(depth[parent] + 1, depth[child])}
        depth |= lanes
        routes.append([parent, *lanes, child])
        nx.add_path(routed, routes[-1])
    columns = [[node for node in routed if depth[node] == column] for column in range(max(depth.values()) + 1)]
    middle: dict[Any, float] = {}

    def stack(nodes: list[Any]) -> None:
        sizes = np.array([heights.get(node, 0) + _ROW_GAP for node in nodes])
        middle.update(zip(nodes, sizes.sum() / 2 - sizes.cumsum() + sizes / 2, strict=True))

    def beside_neighbours(node: Any) -> float:
        return -float(np.mean([middle[other] for other in nx.all_neighbors(routed, node)] or middle[node]))

    for nodes in columns:
        stack(nodes)
    # Moving each node toward its neighbours untangles most crossings.
    for nodes in 3 * (columns + columns[::-1]):
        nodes.sort(key=beside_neighbours)
        stack(nodes)
    return depth, middle, routes
