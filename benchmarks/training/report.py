"""Tables and a plot of the runs."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.training.limit import Limit
from benchmarks.training.runs import Run

# By workload, then by trainer and precision. The runs at one position were made in the same round.
Speeds = Mapping[str, Mapping[tuple[str, str], Sequence[Run]]]
_PANELS_IN_A_ROW = 4
_COLOURS = {"tutorial": "#b0b0b0", "tuned": "#e69f00", "ours": "#0072b2"}


def spread(values: Iterable[float], form: str = ".2f") -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def median_rate(runs: Sequence[Run]) -> float:
    return statistics.median(run.examples_per_second for run in runs)


def ratios(runs: Sequence[Run], others: Sequence[Run]) -> str:
    return spread(run.examples_per_second / other.examples_per_second for run, other in zip(runs, others, strict=True))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def speed_table(speeds: Speeds) -> str:
    header = "workload", "trainer", "examples/s", "against tuned", "against tutorial", "peak RAM, GB", "first step, s"
    return table(
        header,
        (
            [
                workload,
                f"{trainer}, {precision}",
                spread(run.examples_per_second for run in runs),
                *(
                    ratios(runs, by_trainer[peer]) if trainer == "ours" else ""
                    for peer in (("tuned", precision), ("tutorial", "fp32"))
                ),
                f"{statistics.median(run.peak_bytes for run in runs) / 1e9:.2f}",
                f"{statistics.median(run.seconds_to_first_step for run in runs):.0f}",
            ]
            for workload, by_trainer in speeds.items()
            for (trainer, precision), runs in by_trainer.items()
        ),
    )


def limit_table(limits: Mapping[tuple[str, str], Limit], speeds: Speeds) -> str:
    rows = []
    for (workload, precision), limit in limits.items():
        peak, runs = limit.peak_operations_per_second, speeds.get(workload, {}).get(("ours", precision))
        rows.append(
            [
                f"{workload}, {precision}",
                f"{peak / 1e9:.0f} ({limit.peak_library})",
                f"{median_rate(runs) * limit.operations_per_example / peak:.0%}" if runs else "",
                f"{limit.step_over_multiplies:.2f}",
                *(f"{share:.0%}" for share in limit.shares_of_a_step.values()),
            ]
        )
    parts = next(iter(limits.values())).shares_of_a_step
    return table(["workload", "peak GFLOP/s", "our share of it", "a warm step over its multiplies", *parts], rows)


def plot(speeds: Speeds, title: str, path: Path) -> None:
    columns = min(len(speeds), _PANELS_IN_A_ROW)
    rows = math.ceil(len(speeds) / columns)
    figure = Figure(figsize=(3.4 * columns, 2.6 * rows), layout="constrained")
    for number, (workload, by_trainer) in enumerate(speeds.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=workload, xlabel="examples a second")
        for (trainer, precision), runs in reversed(list(by_trainer.items())):
            name, rates = f"{trainer}, {precision}", [run.examples_per_second for run in runs]
            axes.barh(name, median_rate(runs), color=_COLOURS[trainer])
            axes.plot(rates, [name] * len(rates), "k|")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{title}: the median, and a mark for each run", fontsize="medium")
    figure.savefig(path, dpi=90)
