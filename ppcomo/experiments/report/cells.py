"""What the tables say: rounded for reading, and in full for a spreadsheet."""

from ppcomo.experiments.report.rows import CONFIDENCE, Row, Sample
from ppcomo.experiments.report.sections import Section

NOTHING = "-"
LEGEND = (
    "Top-1 is the last epoch's accuracy on the evaluation data: the mean ± the standard deviation "
    "over seeds. Gain is the difference from the variant that its heading names, trained the same "
    f"way on the same seeds; its {CONFIDENCE:.0%} interval is Student's and needs two seeds. "
    "GFLOPs are twice the multiply-adds for one image. Images/s is the median over training epochs."
)


def header(section: Section) -> list[str]:
    paper = "paper (%)" if section.comparable else "paper (not comparable)"
    gain = f"gain on {section.baseline}"
    figures = ["seeds", "top-1 (%)", gain, f"{CONFIDENCE:.0%} interval", paper]
    return ["network", "variant", *figures, "parameters", "GFLOPs", "images/s"]


def cells(row: Row) -> list[str]:
    top1, gain, cost = row.top1, row.gain, row.cost
    interval = gain and gain.interval
    pairs = f" ({len(gain.values)} paired)" if gain and len(gain.values) < len(row.runs) else ""
    return [
        row.network,
        row.variant,
        f"{len(row.runs)}{pairs}",
        f"{top1.mean:.2f}" + ("" if top1.deviation is None else f" ± {top1.deviation:.2f}"),
        f"{gain.mean:+.2f}" if gain else NOTHING,
        f"{interval[0]:+.2f} to {interval[1]:+.2f}" if interval else NOTHING,
        f"{row.published:.2f}" if row.published else NOTHING,
        f"{cost.parameters:,}" if cost else NOTHING,
        f"{cost.flops / 1e9:.{3 if cost.flops >= 1e8 else 4}f}" if cost else NOTHING,
        f"{row.images_per_second:,.0f}",
    ]


def notes(section: Section) -> list[str]:
    lines = []
    if section.departures:
        lines.append(f"Not comparable with the paper: {', '.join(section.departures)}.")
    if section.distinctions:
        lines.append(f"With {', '.join(section.distinctions)}.")
    if section.machines:
        lines.append(f"Trained {'; '.join(section.machines)}.")
    return lines


def record(section: Section, row: Row) -> dict[str, object]:
    """A line of results.csv."""
    gain, cost = row.gain, row.cost
    low, high = (gain and gain.interval) or (None, None)
    fields = {
        "dataset": section.title,
        "network": row.network,
        "variant": row.variant,
        "model": row.first.config.Arch.name,
        "seeds": len(row.runs),
        "top1": row.top1.mean,
        "top1_deviation": row.top1.deviation,
        "paired_seeds": len((gain or Sample([])).values),
        "gain": gain and gain.mean,
        "gain_low": low,
        "gain_high": high,
        "paper_top1": row.published,
        "comparable": section.comparable,
        "parameters": cost and cost.parameters,
        "gflops": cost and cost.flops / 1e9,
        "images_per_second": row.images_per_second,
        "settings": "; ".join([*(section.departures or ()), *section.distinctions]),
        "runs": "; ".join(str(run.folder) for run in row.runs.values()),
    }
    return {key: round(it, 6) if isinstance(it, float) else it for key, it in fields.items()}
