"""The training loop: it steps, evaluates and saves, and at the end chooses the weights to export."""

import contextlib
import logging
import time
from dataclasses import dataclass, field

from finetune_api.recipe import Training
from finetune_trainer.checkpoints.manager import CheckpointManager
from finetune_trainer.runtime.channel import StopRequested, WorkerChannel
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Diverged, Stopped, is_lost_peer
from finetune_trainer.tasks.analysis import sampled
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.training.evaluation import Evaluator, Scores
from finetune_trainer.training.history import BaseScores, History
from finetune_trainer.training.inference import Inference
from finetune_trainer.training.metrics_logger import MetricsLogger
from finetune_trainer.training.sampler import BatchSampler
from finetune_trainer.training.train_step import TrainStep

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """Every rank runs this loop and takes the same branches, so their collectives always match."""

    train_step: TrainStep
    evaluator: Evaluator
    checkpoints: CheckpointManager
    metrics: MetricsLogger
    sampler: BatchSampler
    settings: Training
    world: World
    channel: WorkerChannel
    history: History = field(default_factory=History)

    def resume(self) -> None:
        if saved := self.checkpoints.resume():
            self.history = History.model_validate_json(saved)

    def train(self) -> tuple[int, Scores | None]:
        """Leaves the weights to export in the model, and returns their step and their scores."""
        if self.history.step < (total := self.sampler.total_steps):
            log.info("Training for %d steps in %s, on %s", total, self.train_step.precision, self.world)
        self.metrics.start(self.history)
        try:
            self._evaluate_base()
            chosen = self._choose_model(self._run_steps())
        except Stopped:
            self._save_and_wait()
            kept = "saved and stopped" if self.checkpoints.is_enabled else "stopped"
            raise Stopped(f"{kept} at step {self.history.step}, because a node was told to stop") from None
        except Diverged:
            if self.train_step.precision != "fp16":  # there, good weights can overflow too
                self.checkpoints.discard(self.history.step, self.history.best_step(self.settings.best_metric))
            self.world.barrier()  # or another rank's exit would end rank 0 too soon
            raise
        finally:
            with contextlib.suppress(Exception):  # it would hide the first error
                self.checkpoints.wait()
        self.metrics.finish()
        return chosen

    def inference(self) -> Inference:
        """With the weights as they are now, in the micro-batches of evaluation."""
        return Inference(self.evaluator.data.task, self.evaluator.placed, self.evaluator.batcher)

    def _evaluate_base(self) -> None:
        """A language model can do its task before training, so the report says how much that has gained."""
        is_wanted = isinstance(self.evaluator.data.task, GenerativeTask) and self.evaluator.has_rows
        if is_wanted and self.history.step == 0 < self.sampler.total_steps:
            log.info("Scoring the base model first")
            scores = self.evaluator.evaluate(self.wants_stop)
            answers = [scores.outcomes[index]["prediction"] for index in sampled(len(scores.outcomes))]
            self.history.base = BaseScores(metrics=scores.metrics, answers=answers)

    def _run_steps(self) -> Scores | None:
        """Returns the scores of the last step, if this attempt evaluated it."""
        try:
            while self.history.step < self.sampler.total_steps:
                every = self.settings.eval_every_steps or self.sampler.steps_per_epoch
                scores = self._evaluate() if self.history.step > 0 and self.history.step % every == 0 else None
                if self.history.is_out_of_patience(self.settings):
                    metric = self.settings.best_metric
                    log.info("Stopping early at step %d, as %s no longer improves", self.history.step, metric)
                    self._save_and_wait()
                    return scores
                self._step()
            self._save_and_wait()  # first, so that a failed evaluation or export costs no training
            return self._evaluate()
        except Exception as error:
            # Weights change only after a step's last collective, so a failed one leaves the previous step intact.
            if is_lost_peer(error) and not self.checkpoints.is_sharded:
                with contextlib.suppress(Exception):  # the lost peer is the fault to report
                    self._save()
            raise

    def _step(self) -> None:
        started = time.monotonic()
        step = self.train_step.run(
            self.history.step, wants_stop=self.wants_stop(), wants_save=self.checkpoints.is_time_to_save
        )
        seconds = time.monotonic() - started
        self.history.add_step(step.loss, step.learning_rate, seconds, self.sampler.total_steps)
        self.history.add_precision(self.train_step.precision)
        self.metrics.log_step(self.history.step, step, seconds)
        if step.is_stop_agreed:
            raise Stopped
        self.checkpoints.poll()
        if self.checkpoints.is_due(self.history.step, is_time=step.is_save_agreed):
            self._save(may_overlap=True)  # the other ranks wait for rank 0 in their next step

    def _evaluate(self) -> Scores | None:
        if not self.evaluator.has_rows or self.history.is_evaluated:
            return None
        scores = self.evaluator.evaluate(self.wants_stop)
        self.history.add_evaluation(scores.metrics)
        self.metrics.log_evaluation(self.history.step, scores.metrics)
        if self.history.best_step(self.settings.best_metric) == self.history.step:
            self._save(may_overlap=True)
        return scores

    def _choose_model(self, last_scores: Scores | None) -> tuple[int, Scores | None]:
        ranking = self.history.ranking(self.settings.best_metric)
        # No model is exported, so the numbers are enough.
        if ranking and not self.checkpoints.is_enabled and ranking[0].step != self.history.step:
            return ranking[0].step, Scores(ranking[0].metrics, [])
        step = self.checkpoints.restore_best([evaluation.step for evaluation in ranking], self.history.step)
        if not all(self.world.gather(self.train_step.state.has_finite_weights())):
            raise Diverged(f"The weights are not finite after step {step}. Lower training.learningRate.")
        if ranking:
            log.info("The model of step %d has the best %s", step, self.settings.best_metric)
        scores = last_scores
        if self.evaluator.has_rows and (step != self.history.step or not last_scores):
            scores = self.evaluator.evaluate(self.wants_stop)
        if step:  # a checkpoint of release 0.3.0 has only the mean loss of its first steps
            self.evaluator.check_for_divergence(self.history.first_loss or self.history.losses[0].loss, scores)
        return step, scores

    def _save(self, *, may_overlap: bool = False) -> None:
        best_step = self.history.best_step(self.settings.best_metric)
        self.checkpoints.save(
            self.history.step, self.history.model_dump_json().encode(), best_step, may_overlap=may_overlap
        )

    def _save_and_wait(self) -> None:
        self._save()
        self.world.barrier()

    def wants_stop(self) -> bool:
        return self.channel.has(StopRequested)
