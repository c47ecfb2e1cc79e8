"""Plots the curves of compared runs on shared axes."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from finetune_api.messages import one_line
from finetune_client.comparison.ranking import Comparison
from finetune_client.errors import ClientError, Unusable
from finetune_client.history import Curves

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_MOST_PLOTTED = 10


def check_plot_file(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise Unusable(f"The name of the plot must end with {', '.join(_PLOT_FORMATS)}, and {path} does not.")
    if not find_spec("matplotlib"):
        raise Unusable("A plot needs the package matplotlib. Install it.")


def plot(comparison: Comparison, curves: Mapping[tuple[str | None, str | None], Curves], path: Path) -> None:
    """`curves` has those of each run, by its output and its name. The best runs are in colour, and the rest in grey."""
    import matplotlib
    from matplotlib.figure import Figure

    known = {name for own in curves.values() for name in own}
    scores = [name for name in (f"eval_{comparison.metric}", comparison.metric) if name in known][:1]
    if not (names := [name for name in dict.fromkeys(["loss", "eval_loss", *scores]) if name in known]):
        raise ClientError("There is nothing to plot, since no run has stored a loss or that score in its output.")
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(4 * len(names) + 3, 4), layout="constrained")
        lines = {}
        for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            for place, run in enumerate(comparison.runs):
                if points := curves.get((run.output, run.run), {}).get(name):
                    colour, marker = f"C{place}" if place < _MOST_PLOTTED else "0.8", "." if len(points) < 30 else None
                    steps, values = zip(*points, strict=True)
                    lines[place] = panel.plot(steps, values, color=colour, marker=marker, lw=1, zorder=99 - place)[0]
            panel.set(title=name, xlabel="step")
            panel.grid(alpha=0.3)
        coloured = sorted(place for place in lines if place < _MOST_PLOTTED)
        labels = [one_line(comparison.runs[place].name) for place in coloured]
        figure.legend([lines[place] for place in coloured], labels, loc="outside right upper", fontsize="small")
        try:
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise Unusable(f"{path} cannot be written: {error.strerror}.") from None
