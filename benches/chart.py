"""Draws the kernel heap's times beside the best peer's, as an SVG on standard output.

Usage: cargo bench --bench kernel_heap | python3 benches/chart.py docs/benchmarks.md > docs/kernel_heap.svg
The benchmark's output gives our times, and the page's table of peers gives theirs.
"""

import math
import sys
from pathlib import Path

Row = dict[str, str]

PEERS: tuple[str, ...] = ("Gallatin", "Ouroboros", "mallocMC")
WIDTH: int = 840
LEFT: int = 170
DECADE: int = 125
ROW_HEIGHT: int = 40
TOP: int = 44
SHORTEST_MS: float = 0.01


def table_with(column: str, markdown: str) -> list[Row]:
    """The rows of the first table that has this column."""
    for paragraph in markdown.split("\n\n"):
        lines = [line for line in paragraph.splitlines() if line.startswith("|")]
        cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
        if cells and column in cells[0]:
            return [dict(zip(cells[0], row)) for row in cells[2:]]
    sys.exit(f"found no table with a column {column!r}")


def best_peer(row: Row) -> tuple[float, str]:
    return min((float(row[peer]), peer) for peer in PEERS if row[peer][:1].isdigit())


def x_of(milliseconds: float) -> float:
    return LEFT + DECADE * math.log10(milliseconds / SHORTEST_MS)


def bar(y: int, milliseconds: float, colour: str, label: str) -> str:
    end = x_of(milliseconds)
    return (
        f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="14" fill="{colour}"/>'
        f'<text x="{end + 6:.0f}" y="{y + 12}">{milliseconds:.3g} {label}</text>'
    )


def draw(ours: list[Row], peers: list[Row]) -> str:
    bottom = TOP + ROW_HEIGHT * len(peers)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13" fill="#1a202c">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="20" y="24" font-weight="bold">In-kernel allocation, in milliseconds on a logarithmic scale. '
        "The peers were measured separately.</text>",
    ]
    for tick in (SHORTEST_MS * 10**power for power in range(5)):
        parts.append(f'<path d="M{x_of(tick):.0f} {TOP - 6}V{bottom}" stroke="#e2e6ec"/>')
        parts.append(f'<text x="{x_of(tick):.0f}" y="{bottom + 16}" text-anchor="middle">{tick:g}</text>')
    for index, row in enumerate(peers):
        y, name = TOP + ROW_HEIGHT * index, row["Workload"]
        time = next(float(own["Ours"]) for own in ours if own["Workload"] == name)
        peer_time, peer = best_peer(row)
        parts.append(f'<text x="{LEFT - 10}" y="{y + 20}" text-anchor="end">{name.replace("`", "")}</text>')
        parts.append(bar(y, time, "#2b6cb0", "cuda-allocator"))
        parts.append(bar(y + 16, peer_time, "#a0aec0", peer))
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    page: str = Path(sys.argv[1]).read_text(encoding="utf-8")
    print(draw(table_with("Ours", sys.stdin.read()), table_with(PEERS[0], page)))
