#!/usr/bin/env python3
"""Prints the results of loaders.py as Markdown tables, and draws them as an SVG chart.

usage: loaders_report.py RESULTS.json [CHART.svg]
"""

import json
import statistics
import sys
from html import escape
from pathlib import Path

GIGA = 1e9
MIB = 1 << 20
LINK = "the link"


def median(row):
    return statistics.median(run["seconds"] for run in row["runs"])


def cases(results):
    grouped = {}
    for row in results["loads"]:
        name = f"{row['workload']}, {'cached' if row['cached'] else 'not cached'}"
        grouped.setdefault(name, []).append(row)
    return grouped


def _line(*cells):
    return "| " + " | ".join(" ".join(str(c).replace("|", "/").split()) for c in cells) + " |"


def _table(heads, rows):
    return "\n".join([_line(*heads), _line(*["---"] * len(heads)), *(_line(*row) for row in rows)])


def _measured(rows, loader):
    return next((row for row in rows if row["loader"] == loader and row["runs"]), None)


def _load_cells(row, rows):
    if not row["runs"]:
        return [row["loader"], f"did not run: {row.get('error', 'the run ended first')}", *[""] * 6]
    seconds = median(row)
    times = [run["seconds"] for run in row["runs"]]
    speed = row["size"] / seconds
    moves = row["loader"] != "weightfs-attach"
    link, base = _measured(rows, LINK), _measured(rows, "safetensors")
    host = f"{max(run['host_bytes'] for run in row['runs']) / MIB:.0f}"
    if "daemon_host_bytes" in row:
        host += f" + {row['daemon_host_bytes'] / MIB:.0f} in the daemon"
    return [
        row["loader"],
        f"{seconds:.4f}" + (f" (then: {row['error']})" if "error" in row else ""),
        f"{min(times):.4f} to {max(times):.4f}",
        len(times),
        f"{speed / GIGA:.1f}" if moves else "",
        f"{median(link) / seconds:.2f}" if link and moves else "",
        f"{median(base) / seconds:.1f}" if base else "",
        host,
    ]


def _token_cells(how, rows):
    runs = [row for row in rows if row["how"] == how and "error" not in row]
    if not runs:
        error = next(row["error"] for row in rows if row["how"] == how)
        return [how, f"did not run: {error}", *[""] * 4]
    medians = (statistics.median(r[key] for r in runs) for key in ("seconds", "imports", "model"))
    tokens = ", ".join(sorted({str(run["token"]) for run in runs}))
    return [how, *(f"{seconds:.2f}" for seconds in medians), len(runs), tokens]


def tables(results):
    parts = [f"{results['gpu'] or 'No GPU'}, {results['processors']} cores, {results['kernel']}"]
    heads = ["loader", "median s", "range", "runs", "GB/s"]
    heads += ["of the link", "times safetensors", "host MiB"]
    for name, rows in cases(results).items():
        parts.append(f"{name} ({rows[0]['size'] / GIGA:.2f} GB)")
        parts.append(_table(heads, [_load_cells(row, rows) for row in rows]))
    if rows := results["first_token"]:
        heads = ["first token by", "median s", "imports", "context and model", "runs", "token"]
        ways = sorted({row["how"] for row in rows})
        parts.append(_table(heads, [_token_cells(how, rows) for how in ways]))
    return "\n\n".join(parts)


def chart(results, case="dense, cached"):
    """A bar for each loader's speed in one case, and one for the link."""
    rows = [r for r in cases(results)[case] if r["runs"] and r["loader"] != "weightfs-attach"]
    bars = sorted(((row["size"] / median(row), row["loader"]) for row in rows), reverse=True)
    left, span, pitch, top = 170, 440, 26, 44
    height = top + pitch * len(bars) + 8
    title = f"{rows[0]['size'] / GIGA:.1f} GB, {case}, to {results['gpu'] or 'the CPU'}"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}"'
        ' font-family="sans-serif" font-size="14" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="26" font-weight="bold">{escape(title)}</text>',
    ]
    for number, (speed, name) in enumerate(bars):
        y, width = top + pitch * number, span * speed / max(bars)[0]
        colour = "#1f6feb" if name.startswith("weightfs") else "#9aa4af"
        lines += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="18" fill="{colour}"/>',
            f'<text x="{left + width + 6:.1f}" y="{y + 14}">{speed / GIGA:.1f} GB/s</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    measured = json.loads(Path(sys.argv[1]).read_text())
    print(tables(measured))
    if sys.argv[2:]:
        Path(sys.argv[2]).write_text(chart(measured))
