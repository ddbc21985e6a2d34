"""Draw the JSON of ops.py as an SVG chart. It needs matplotlib.

python benchmarks/chart.py results.json docs/gpu.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot, ticker

COLOURS = {"xnpy": "#0072b2", "eager": "#999999", "compiled": "#e69f00"}
NAMES = {"xnpy": "xnpy", "eager": "PyTorch eager", "compiled": "torch.compile"}


def draw(run: dict[str, Any], path: Path) -> None:
    """Shares of the copy rate if the run had torch.compile in it, else the speedup of every op."""
    rows = [row for row in run["results"] if "compiled" in row["seconds"]] or run["results"]
    labels = [f"{row['op']} {'x'.join(map(str, row['shape']))}" for row in rows]
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "xnpy", "font.size": 9}):
        figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.24 * len(rows)), layout="constrained")
        if "compiled" in rows[0]["seconds"]:
            for who in reversed(NAMES):
                shares = [100 * row["bytes"] / row["seconds"][who] / run["copy_rate"] for row in rows]
                axes.scatter(shares, labels, color=COLOURS[who], label=NAMES[who], zorder=2)
            axes.set(xlabel="% of the copy rate", xlim=(0, 105))
            figure.legend(loc="outside lower center", ncols=3, frameon=False, reverse=True)
        else:
            speedups = [row["seconds"]["eager"] / row["seconds"]["xnpy"] for row in rows]
            bars = axes.barh(labels, [each - 1 for each in speedups], left=1, color=COLOURS["xnpy"], zorder=2)
            axes.bar_label(bars, [f"{each:.1f}" for each in speedups], padding=3)
            axes.set(xscale="log", xlim=(0.6, 1.5 * max(speedups)), xlabel="times as fast as PyTorch eager")
            axes.xaxis.set(
                major_locator=ticker.LogLocator(2), major_formatter="{x:g}", minor_locator=ticker.NullLocator()
            )
        axes.set(title=f"{run['device']}; {run['dtype']}", ylim=(len(rows) - 0.4, -0.6))
        axes.grid(color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.results.read_text()), options.chart)


if __name__ == "__main__":
    main()
