"""A reference that follows the policy as a moving average, and log-probs for rows that have aged."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from regraft.features.controls import rows
from regraft.upstream.trainers import GRPOTrainer, Inputs


class MovingAverage:
    """Averages the trained weights in float32: in 16 bits, a small alpha rounds every step away.

    With adapters there is no reference model, so the averages are swapped into the policy while it is one.
    """

    def __init__(self, policy: torch.nn.Module, reference: torch.nn.Module | None, alpha: float) -> None:
        self._alpha, self.is_in_policy = alpha, reference is None
        self._has_moved = False
        trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        targets = trained if reference is None else dict(reference.named_parameters(remove_duplicate=False))
        for name, weight in trained.items():
            if name not in targets or targets[name].shape != weight.shape:
                raise ValueError(
                    f"ref_model_ema_alpha cannot average {name}: the reference, which TRL loads from the "
                    "model's files, has no such weight of this shape. Save the changed model and load it "
                    "from there, or pass adapters as peft_config."
                )
        self._weights = {name: (weight, targets[name]) for name, weight in trained.items()}
        self.averages = {
            name: target.detach().to(weight.device, torch.float32, copy=self.is_in_policy)
            for name, (weight, target) in self._weights.items()
        }

    def start(self) -> None:
        """Only now are adapters the same on all ranks, and loaded from a checkpoint."""
        if self.is_in_policy and not self._has_moved:
            self.load({name: weight.detach() for name, (weight, _) in self._weights.items()})

    @torch.no_grad()
    def step(self) -> None:
        for name, (weight, _) in self._weights.items():
            self.averages[name] = self.averages[name].to(weight.device).lerp_(weight.float(), self._alpha)
        self._publish()

    @torch.no_grad()
    def load(self, averages: dict[str, Tensor]) -> None:
        if averages.keys() != self.averages.keys():
            raise ValueError(
                "The checkpoint's moving-average reference is of other weights than are trained now. "
                "Train the same weights, or delete its regraft_controls_state.pt to start a fresh one."
            )
        for name, average in averages.items():
            self.averages[name].copy_(average)
        self._publish()

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        trained = {name: weight.data for name, (weight, _) in self._weights.items()}
        self._set_weights({name: self.averages[name].to(data) for name, data in trained.items()})
        try:
            yield
        finally:
            self._set_weights(trained)

    def _set_weights(self, values: dict[str, Tensor]) -> None:
        for name, (weight, _) in self._weights.items():
            weight.data = values[name]
        torch.clear_autocast_cache()  # it remembers each weight's cast by identity

    def _publish(self) -> None:
        self._has_moved = True
        if not self.is_in_policy:
            for name, (_, target) in self._weights.items():
                target.copy_(self.averages[name])


@torch.no_grad()
def score(trainer: GRPOTrainer, model: torch.nn.Module, batch: Inputs) -> Tensor:
    """Log-probs of the batch's completions, by the release's own method."""
    method = getattr(trainer, "_get_per_token_logps_and_entropies", None) or trainer._get_per_token_logps
    result = method(
        model,
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
        torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
        batch["completion_ids"].size(1),
        batch_size=trainer.args.per_device_train_batch_size,
        **rows.model_inputs(batch),
    )
    logps: Tensor = result[0] if isinstance(result, tuple) else result
    return logps
