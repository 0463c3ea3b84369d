"""The speed-ups as a picture: a line for each group, and a dot for each case."""

from matplotlib.figure import Figure
from report import by_group


def draw(outcomes, path):
    groups = by_group(outcomes)
    figure = Figure(figsize=(8, 0.28 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for place, own in enumerate(groups.values()):
        colours = ["#2a7ab0" if outcome.lowest >= outcome.row.goal else "#e08a1e" for outcome in own]
        axes.scatter([outcome.lowest for outcome in own], [place] * len(own), c=colours, s=22, alpha=0.7)
    axes.set_yticks(range(len(groups)), groups, fontsize=9)
    axes.set(xscale="log", ylim=(len(groups), -1), xlabel="speed-up over the best peer (orange: short of its goal)")
    axes.set_xticks([0.5, 1, 2, 3, 5, 10, 30, 100, 300])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
    figure.savefig(path, dpi=110)
