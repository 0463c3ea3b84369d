"""The speed-ups as a picture."""

from matplotlib.figure import Figure


def draw(rows, ratios, path):
    rows = [row for row in rows if row.label in ratios]
    figure = Figure(figsize=(8, 0.17 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    lowest = [min(ratios[row.label].values()) for row in rows]
    colours = ["#2a7ab0" if ratio >= row.goal else "#e08a1e" for ratio, row in zip(lowest, rows, strict=True)]
    axes.barh(places, [ratio - 1 for ratio in lowest], left=1, color=colours)
    axes.plot([row.goal for row in rows], places, "k|", label="goal")
    axes.set_yticks(places, [row.label for row in rows], fontsize=7)
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="speed-up over the best peer (orange: short of its goal)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.legend()
    figure.savefig(path, dpi=110)
