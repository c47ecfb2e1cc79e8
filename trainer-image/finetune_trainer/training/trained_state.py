"""What training changes: the trained weights, their optimizer and the loss scale. A checkpoint saves this."""

from collections.abc import Iterable
from functools import cached_property

import torch

from finetune_api.recipe import Training
from finetune_trainer.checkpoints.shards import Shapes
from finetune_trainer.checkpoints.store import Tensors
from finetune_trainer.models.placement import PlacedModel
from finetune_trainer.models.sharding import local_part
from finetune_trainer.runtime.distributed import World
from finetune_trainer.training.optimizer import BlockwiseAdamW, FusedAdamW, build_optimizer

_SCALE, _GOOD_STEPS = "loss_scaler/scale", "loss_scaler/good_steps"
_SHARDED_PARTS = ("", "/exp_avg", "/exp_avg_sq")
# At torch's first scale of 2**16, a new head's gradient overflows, and the first batches would be skipped.
_FIRST_SCALE = 2.0**12


class TrainedState:
    """If the model is sharded, the optimizer works on this rank's rows as plain tensors."""

    def __init__(self, placed: PlacedModel, settings: Training, world: World, *, scales_loss: bool) -> None:
        self.model, self._placed, self._settings, self._world = placed.model, placed, settings, world
        scaler: type[torch.amp.GradScaler] = torch.amp.GradScaler
        if placed.sharding:
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

            scaler = ShardedGradScaler  # an overflow on one rank must lower the scale on all
            placed.sharding.reshard()
        self.scaler = scaler(world.device.type, _FIRST_SCALE, enabled=scales_loss)
        self._trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self._stepped: Tensors = dict(self._trained)
        self.shapes: Shapes = {}
        if placed.sharding:
            self._stepped = {name: part for name, weight in self._trained.items() if len(part := local_part(weight))}
            self.shapes = {name + end: list(x.shape) for name, x in self._trained.items() for end in _SHARDED_PARTS}
        if not settings.only_evaluates:
            self._optimizer  # noqa: B018  # on a GPU its state must have its memory before the first pass

    @cached_property
    def _optimizer(self) -> BlockwiseAdamW | FusedAdamW:
        return build_optimizer(list(self._stepped.values()), self._settings, self._world.device)

    def clip(self, max_norm: float) -> torch.Tensor:
        """Returns the norm of the whole gradient."""
        for name, part in self._stepped.items() if self.shapes else ():
            part.grad = None if (gradient := self._trained[name].grad) is None else local_part(gradient)
        self.scaler.unscale_(self._optimizer)
        return self._optimizer.clip(max_norm, self._world.all_reduce if self.shapes else None)

    def step(self, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self.scaler.update()
        self.zero_grad()

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()
        for weight in self._trained.values() if self.shapes else ():
            weight.grad = None

    def has_finite_weights(self) -> bool:
        return all(weight.isfinite().all() for weight in self._stepped.values())

    def weights(self) -> Tensors:
        """Tied weights appear once. With an adapter, only what is trained."""
        trained = {name: local_part(weight) for name, weight in self._trained.items()}
        if self._placed.adapter:
            return trained
        stored = self.model.state_dict(keep_vars=True).keys()
        return trained | {name: buffer for name, buffer in self.model.named_buffers() if name in stored}

    def optimizer_state(self) -> Tensors:
        states = ((name, self._optimizer.state.get(weight, {})) for name, weight in self._stepped.items())
        tensors = {f"{name}/{part}": value for name, state in states for part, value in state.items()}
        if scaler := self.scaler.state_dict():
            tensors |= {_SCALE: torch.tensor(scaler["scale"]), _GOOD_STEPS: torch.tensor(scaler["_growth_tracker"])}
        return tensors

    def restore_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        own = self.weights()
        for name, values in weights:
            if name in own:
                own.pop(name).copy_(values)
        if own:
            raise KeyError(f"the checkpoint lacks the weight {min(own)}")

    def restore_optimizer(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        scaler = self.scaler.state_dict()
        for key, value in tensors:
            name, _, part = key.rpartition("/")
            if name in self._stepped:
                self._optimizer.state[self._stepped[name]][part] = value.to(self._world.device, copy=True)
            elif key in (_SCALE, _GOOD_STEPS) and scaler:
                scaler |= {"scale": float(value)} if key == _SCALE else {"_growth_tracker": int(value)}
        if scaler:
            self.scaler.load_state_dict(scaler)
