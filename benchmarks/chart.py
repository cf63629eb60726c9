"""Draws docs/comparison.svg from the first table of docs/performance.md: `python benchmarks/chart.py`."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, BARS_LEFT, LONGEST_BAR, LINE, GAP = 720, 290, 380, 19, 14


def read_table():
    """{workload: {engine: tokens/s}}. The last two columns are ratios."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    header, _, *rows = ([cell.strip(" `*") for cell in line.split("|")[1:-3]] for line in table.splitlines())
    return {row[0]: {name: float(n) for name, n in zip(header[1:], row[1:], strict=True) if n} for row in rows}


def draw(speeds):
    parts = ['<text x="16" y="26" font-weight="bold">Tokens a second on two CPU cores, SmolLM2-1.7B in 4 bits</text>']
    y = 44
    for workload, engines in speeds.items():
        parts.append(f'<text x="16" y="{y + 13}" font-weight="bold">{workload}</text>')
        for engine, speed in sorted(engines.items(), key=lambda pair: -pair[1]):
            length = round(LONGEST_BAR * speed / max(engines.values()))  # each workload has its own scale
            colour = "#2563eb" if engine == "Tercet" else "#b6bcc6"
            parts += [
                f'<text x="{BARS_LEFT - 8}" y="{y + 13}" text-anchor="end">{engine}</text>',
                f'<rect x="{BARS_LEFT}" y="{y + 1}" width="{length}" height="{LINE - 4}" fill="{colour}"/>',
                f'<text x="{BARS_LEFT + length + 6}" y="{y + 13}">{speed:.1f}</text>',
            ]
            y += LINE
        y += GAP
    size = f'width="{WIDTH}" height="{y}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([svg, f'<rect {size} rx="6" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "comparison.svg").write_text(draw(read_table()))
