"""Maximum-weight bipartite matching on sparse graphs, in memory linear in the edge count."""

from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray


def find_contested_edges(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return whether each edge (`rows[i]`, `columns[i]`) shares its row or column with another."""
    return (np.bincount(rows)[rows] > 1) | (np.bincount(columns)[columns] > 1)


def compute_max_matching_weight(
    rows: NDArray[np.intp], columns: NDArray[np.intp], weights: NDArray[np.intp]
) -> int:
    """Compute the total weight of a maximum-weight matching.

    This is the Hungarian method with shortest augmenting paths. Each search visits only nearby
    vertices, whereas SciPy's sparse solver takes time linear in the column count for every row.

    Args:
        rows: The row vertex of each edge, (E,).
        columns: The column vertex of each edge, (E,). No edge occurs twice.
        weights: The positive integer weight of each edge, (E,).

    Returns:
        The maximum sum of `weights` over edges that share no vertex.
    """
    is_contested = find_contested_edges(rows, columns)  # every other edge is in the matching
    costs: dict[int, dict[int, int]] = {}  # row -> column -> cost
    edges = (values[is_contested].tolist() for values in (rows, columns, weights))
    for row, column, weight in zip(*edges, strict=True):
        # Each row also has a zero-cost dummy column, ~row, that stands for leaving it unmatched.
        costs.setdefault(row, {~row: 0})[column] = -weight

    row_of_column: dict[int, int] = {}
    column_of_row: dict[int, int] = {}
    potentials: dict[int, int] = {}  # the dual variable of each column
    # Rows are shuffled: in sorted order, every search could retrace a chain of overlapping tracks.
    for start_row in np.random.default_rng(0).permutation(list(costs)).tolist():
        # Dijkstra's search on reduced costs, from `start_row` to the nearest unmatched column.
        heap: list[tuple[int, bool, int, int]] = []
        visited: dict[int, tuple[int, int]] = {}  # column -> its distance and preceding row
        row, offset = start_row, 0
        while True:
            for column, cost in costs[row].items():
                distance = offset + cost - potentials.get(column, 0)
                heappush(heap, (distance, column in row_of_column, column, row))
            distance, is_matched, column, row = heappop(heap)
            while column in visited:
                distance, is_matched, column, row = heappop(heap)
            visited[column] = distance, row
            if not is_matched:
                break
            row = row_of_column[column]
            offset = distance - costs[row][column] + potentials.get(column, 0)

        for index, (column_distance, _) in visited.items():
            potentials[index] = potentials.get(index, 0) + column_distance - distance

        # Augment the matching along the path, from its last column back to `start_row`.
        while True:
            row = row_of_column[column] = visited[column][1]
            previous_column = column_of_row.get(row, column)
            column_of_row[row] = column
            column = previous_column
            if row == start_row:
                break
    total_cost = sum(costs[row][column] for row, column in column_of_row.items())
    return int(weights[~is_contested].sum()) - total_cost
