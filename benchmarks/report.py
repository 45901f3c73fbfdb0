"""Figures as Markdown tables and as a chart, and their places in the docs."""

import math
import re
import statistics
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_suffix(".svg")
README = PAGE.parents[1] / "README.md"

dry = False


class Sample(list):
    """One figure from each round. It prints as its median, with half its range as a share of that."""

    @property
    def median(self):
        return statistics.median(self) if self else math.nan

    def __str__(self):
        if not self:
            return ""
        spread = (max(self) - min(self)) / 2 / self.median if self.median else 0
        return number(self.median) + (f" ±{spread:.0%}" if len(self) > 1 else "")


def number(value):
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if value >= 99.95 or isinstance(value, int) else f"{value:#.3g}"


def sample(rounds, key, scale=1):
    return Sample(figures[key] * scale for figures in rounds)


def ratio(one, other):
    return number(one.median / other.median)


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def not_measured(why):
    return f"**Not measured:** {why}."


def publish(section, text, page=None):
    """Replace what stands between the section's two comments, if the page has them."""
    page = page or PAGE
    place = re.compile(rf"(<!-- {section} -->\n).*?(<!-- /{section} -->)", re.DOTALL)
    new, count = place.subn(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text("utf-8"))
    if count and not dry:
        page.write_text(new, "utf-8")


def copy_to_readme(section):
    if found := re.search(
        rf"<!-- {section} -->\n(.*?)\n<!-- /{section} -->", PAGE.read_text("utf-8"), re.DOTALL
    ):
        publish(section, found[1], README)


def withdraw(section, why):
    """Old figures must not stand among new ones."""
    for page in (PAGE, README):
        publish(section, not_measured(why), page)


def draw(panels):
    """Write a bar chart, and give its link. `panels` maps a title to the value of each contender."""
    width, label, longest, line = 440, 140, 230, 22
    height = line * (max(map(len, panels.values())) + 2)
    shapes = []
    for index, (title, values) in enumerate(panels.items()):
        x, y = 16 + width * (index % 2), 28 + height * (index // 2)
        shapes.append(f'<text x="{x}" y="{y}" font-weight="bold">{title}</text>')
        for name, value in sorted(values.items(), key=lambda item: item[1]):
            y += line
            bar = longest * value / max(values.values())
            colour = "#0969da" if name == "midstream" else "#afb8c1"
            shapes += [
                f'<text x="{x + label - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{x + label}" y="{y - 12}" width="{bar:.1f}" height="15" fill="{colour}"/>',
                f'<text x="{x + label + bar + 6:.1f}" y="{y}">{number(value)}</text>',
            ]
    size = f'width="{2 * width + 16}" height="{height * ((len(panels) + 1) // 2) + 8}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        "<title>midstream beside other agent libraries. Shorter is better.</title>",
        f'<rect {size} fill="#ffffff"/>',
    ]
    if not dry:
        CHART.write_text("\n".join([*head, *shapes, "</svg>\n"]), "utf-8")
    return f"![The table below as bars]({CHART.name})"
