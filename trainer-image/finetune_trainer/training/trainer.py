"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from finetune_api.recipe import Training
from finetune_trainer.checkpoints.manager import Keeper
from finetune_trainer.runtime.errors import Diverged, Stopped
from finetune_trainer.runtime.faults import is_lost_peer
from finetune_trainer.training.evaluation import Scores
from finetune_trainer.training.history import History
from finetune_trainer.training.metrics_logger import MetricsLogger
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import TrainStep

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    """Every rank runs it, and takes the same turns."""

    learner: TrainStep
    history: History
    schedule: BatchSampler
    settings: Training
    keeper: Keeper
    meter: MetricsLogger
    evaluate: Callable[[], Scores] | None
    wants_stop: Callable[[], bool]

    def run(self) -> tuple[int, Scores | None]:
        """Leaves the weights to export in the model, and returns their step and their scores."""
        try:
            with self._saving_if_a_peer_dies():
                last_scores = self._train()
            return self._choose_model(last_scores)
        except Stopped:
            self.keeper.save()
            kept = "saved and stopped" if self.keeper.is_saving else "stopped"
            raise Stopped(f"{kept} at step {self.history.step}, because a node was told to stop") from None
        except Diverged:
            self.keeper.discard_current()
            raise

    @contextlib.contextmanager
    def _saving_if_a_peer_dies(self) -> Iterator[None]:
        """Weights change only after a step's last collective, so a failed one leaves the step before it whole."""
        try:
            yield
        except Exception as error:
            if is_lost_peer(error):
                with contextlib.suppress(Exception):  # the lost peer is the fault to report
                    self.keeper.save_alone()
            raise

    def _train(self) -> Scores | None:
        history = self.history
        while True:
            is_last = history.step == self.schedule.total_steps
            if is_last:
                self.keeper.save()
            scores = self._evaluate_if_due(is_last=is_last)
            if is_last:
                return scores
            if history.is_out_of_patience(self.settings):
                log.info("Stopping early at step %d, as %s no longer improves", history.step, self.settings.best_metric)
                self.keeper.save()
                return scores
            started = time.monotonic()
            step = self.learner.take_step(history.step, wants_stop=self.wants_stop())
            seconds = time.monotonic() - started
            history.add_step(step.loss, step.learning_rate, seconds, self.schedule.total_steps)
            self.meter.finish_step(history.step, step, seconds)
            if step.is_stop_agreed:
                raise Stopped
            self.keeper.save_if_due()

    def _evaluate_if_due(self, *, is_last: bool) -> Scores | None:
        history = self.history
        every = self.settings.eval_every_steps or self.schedule.steps_per_epoch
        is_due = is_last or (history.step > 0 and history.step % every == 0)
        if not (self.evaluate and is_due) or history.is_evaluated:
            return None
        scores = self.evaluate()
        history.add_evaluation(scores.metrics)
        self.meter.finish_evaluation(history.step, scores.metrics)
        if history.best_step(self.settings.best_metric) == history.step:
            self.keeper.save()
        return scores

    def _choose_model(self, last_scores: Scores | None) -> tuple[int, Scores | None]:
        ranking = self.history.ranking(self.settings.best_metric)
        if ranking and not self.keeper.is_saving:  # no model is exported, so the numbers are enough
            return ranking[0].step, Scores(ranking[0].metrics, [])
        step = self.keeper.go_back_to_first_whole([evaluation.step for evaluation in ranking])
        if not self.learner.has_finite_weights():
            raise Diverged(f"The weights are not finite after step {step}. Lower training.learningRate.")
        if ranking:
            log.info("The model of step %d has the best %s", step, self.settings.best_metric)
        if self.evaluate and (step != self.history.step or not last_scores):
            return step, self.evaluate()
        return step, last_scores
