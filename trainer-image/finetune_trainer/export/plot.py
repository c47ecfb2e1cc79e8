"""Draws the loss and the metrics over the steps."""

from pathlib import Path

from finetune_trainer.export.report import Report


def plot_history(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # which takes a second, and only the first rank needs
    from matplotlib.ticker import MaxNLocator

    losses, evaluations = report.history.losses, report.history.evaluations
    figure = Figure(figsize=(10 if evaluations else 6, 3.8), layout="constrained")
    loss_panel, *metric_panel = panels = figure.subplots(1, 2 if evaluations else 1, squeeze=False, sharex=True)[0]
    loss_panel.set_title("Loss")
    marker = "." if len(losses) < 30 else None
    loss_panel.plot([p.step for p in losses], [p.loss for p in losses], linewidth=1, marker=marker, label="training")
    steps = [evaluation.step for evaluation in evaluations]
    for name in evaluations[-1].metrics if evaluations else ():
        panel, label = (loss_panel, "evaluation") if name == "loss" else (metric_panel[0], name)
        panel.plot(steps, [evaluation.metrics[name] for evaluation in evaluations], marker="o", label=label)
        metric_panel[0].set_title("Evaluation")
    for panel in panels:
        if report.recipe.training.best_metric:
            panel.axvline(report.model_step, color="grey", linestyle=":", label="exported")
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.grid(alpha=0.3)
        panel.legend()
    figure.savefig(path, dpi=110)
