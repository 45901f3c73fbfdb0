"""Figures as Markdown tables and as a chart, and their places in the docs page."""

import math
import re
import statistics
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_suffix(".svg")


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


def number(value, digits=3):
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if value >= 99.95 or isinstance(value, int) else f"{value:#.{digits}g}"


def sample(rounds, key, scale=1):
    return Sample(figures[key] * scale for figures in rounds)


def ratio(one, other):
    return one.median / other.median


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def targets(*rows):
    """Each row is what is compared, its figure, and the most that it may be. Without peers some have none."""
    verdicts = [
        [what, f"{most:g}", number(figure, 4), "met" if figure <= most else "**missed**"]
        for what, figure, most in rows
        if not math.isnan(figure)
    ]
    return table(["Target", "At most", "Measured", "Verdict"], verdicts)


def not_measured(why):
    return f"**Not measured:** {why}."


def summary():
    """The count of the verdicts in the page, and each miss. It holds after a run of some sections too."""
    page = PAGE.read_text("utf-8").partition("<!-- /summary -->")[2]
    verdicts = re.findall(r"(?m)^\| (.+) \| (.+) \| (.+) \| (met|\*\*missed\*\*) \|$", page)
    misses = [
        f"- **Missed:** {what} is {measured}, against at most {most}."
        for what, most, measured, verdict in verdicts
        if verdict != "met"
    ]
    gaps = [f"- {line}" for line in page.splitlines() if line.startswith("**Not measured:**")]
    count = f"{len(verdicts) - len(misses)} of the {len(verdicts)} targets on this page are met."
    return "\n".join([count, "", *misses, *gaps]).strip()


def publish(section, text):
    """Replace what stands between the section's two comments in the page."""
    place = re.compile(rf"(<!-- {section} -->\n).*?(<!-- /{section} -->)", re.DOTALL)
    page, count = place.subn(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text("utf-8"))
    if count != 1:
        raise SystemExit(f"{PAGE} needs the lines <!-- {section} --> and <!-- /{section} -->, once each.")
    PAGE.write_text(page, "utf-8")


def draw(panels):
    """A bar chart, two panels to a row. `panels` maps a title to the value of each contender."""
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
    CHART.write_text("\n".join([*head, *shapes, "</svg>\n"]), "utf-8")
