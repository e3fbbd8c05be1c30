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
LINK, DISK = "the link", "the disk"
CHARTED = ["weightfs", "safetensors-prefetch", "instanttensor", "fastsafetensors"]


def median(row):
    return statistics.median(run["seconds"] for run in row["runs"])


def title(row):
    cores = row["cores"]
    limit = f"a quota of {cores[5:]} CPUs" if cores.startswith("quota") else f"{cores} cores"
    return f"{row['workload']}, {'cached' if row['cached'] else 'not cached'}, {limit}"


def cases(results):
    grouped = {}
    for row in results["loads"]:
        grouped.setdefault(title(row), []).append(row)
    return grouped


def _line(*cells):
    return "| " + " | ".join(" ".join(str(c).replace("|", "/").split()) for c in cells) + " |"


def _table(heads, rows):
    return "\n".join([_line(*heads), _line(*["---"] * len(heads)), *(_line(*row) for row in rows)])


def _measured(rows, loader):
    return next((row for row in rows if row["loader"] == loader and row["runs"]), None)


def _load_cells(row, rows):
    name = ", ".join(filter(None, [row["loader"], row["setting"]]))
    if not row["runs"]:
        return [name, f"did not run: {row.get('error', 'the run ended first')}", *[""] * 6]
    seconds = median(row)
    times = [run["seconds"] for run in row["runs"]]
    moves = row["loader"] != "weightfs-attach"
    link = _measured(rows, LINK) or _measured(rows, DISK)
    return [
        name,
        f"{seconds:.4f}" + (f" (then: {row['error']})" if "error" in row else ""),
        f"{min(times):.4f} to {max(times):.4f}",
        f"{row['size'] / seconds / GIGA:.1f}" if moves else "",
        f"{median(link) / seconds:.2f}" if link and moves else "",
        f"{statistics.median(run.get('cpu_seconds', 0) for run in row['runs']):.2f}",
        f"{max(run['host_bytes'] for run in row['runs']) / MIB:.0f}",
        f"{row['first']['seconds']:.4f}" if "seconds" in row.get("first", {}) else "",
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
    heads = ["loader", "median s", "range", "GB/s", "of the link or disk", "CPU s", "resident MiB"]
    heads += ["first after mounting"]
    for name, rows in cases(results).items():
        parts.append(f"{name} ({rows[0]['size'] / GIGA:.2f} GB)")
        parts.append(_table(heads, [_load_cells(row, rows) for row in rows]))
    if rows := results["first_token"]:
        heads = ["first token by", "median s", "imports", "context and model", "runs", "token"]
        ways = sorted({row["how"] for row in rows})
        parts.append(_table(heads, [_token_cells(how, rows) for how in ways]))
    return "\n\n".join(parts)


def chart(results):
    """For each number of cores, a bar for each loader's speed on the cached dense model."""
    groups = [
        rows
        for rows in cases(results).values()
        if (rows[0]["workload"], rows[0]["cached"]) == ("dense", True)
        and rows[0]["cores"].isdigit()
    ]
    size = groups[0][0]["size"]
    link = size / statistics.median(median(_measured(rows, LINK)) for rows in groups)
    left, span, pitch, y = 240, 380, 22, 56
    heading = f"A process's first load of {size / GIGA:.1f} GB, cached, to {results['gpu']}"
    lines = [f'<text x="12" y="24" font-weight="bold">{escape(heading)}</text>']
    for rows in groups:
        lines.append(
            f'<text x="12" y="{y + 13}" font-weight="bold">{rows[0]["cores"]} cores</text>'
        )
        for row in filter(None, (_measured(rows, name) for name in CHARTED)):
            speed = size / median(row)
            width = span * speed / link
            colour = "#1f6feb" if row["loader"] == "weightfs" else "#9aa4af"
            lines += [
                f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{row["loader"]}</text>',
                f'<rect x="{left}" y="{y}" width="{width:.1f}" height="16" fill="{colour}"/>',
                f'<text x="{left + width + 6:.1f}" y="{y + 13}">{speed / GIGA:.1f}</text>',
            ]
            y += pitch
        y += pitch // 2
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y}"'
        ' font-family="sans-serif" font-size="14" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<path d="M{left + span} 52V{y - 12}" stroke="#c9d1d9" stroke-dasharray="4"/>',
        f'<text x="{left + span}" y="46" text-anchor="middle">'
        f"the link: {link / GIGA:.1f} GB/s</text>",
        *lines,
    ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    measured = json.loads(Path(sys.argv[1]).read_text())
    print(tables(measured))
    if sys.argv[2:]:
        Path(sys.argv[2]).write_text(chart(measured))
