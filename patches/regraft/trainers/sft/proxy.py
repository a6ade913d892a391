"""The model as transformers' `compute_loss` calls it, on releases where the model works out SFT's loss."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regraft.engine.kernels.logprobs import Request
from regraft.engine.model.wrappers import unwrap
from regraft.engine.scoring.lazy_logits import LazyLogits
from regraft.trainers.sft.batches import IGNORED, Scored, Scoring
from regraft.trainers.sft.probe import OwnLoss
from regraft.trainers.shared import calls, steps
from regraft.trainers.shared.assumptions import Assumptions
from regraft.upstream import releases
from regraft.upstream.trainers import Inputs


class _Output(dict[str, Any]):
    """Read by key and by attribute, as a model's own is."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class ModelProxy:
    assumptions: Assumptions
    model: nn.Module
    labels: Tensor  # transformers keeps them from the model if a function works out the loss
    is_chunked: bool

    def __call__(self, **arguments: Tensor) -> object:
        inputs = {
            name: value for name, value in arguments.items() if name not in ("labels", "num_items_in_batch")
        }
        balance, items = self._balance(inputs), arguments.get("num_items_in_batch")
        own_loss = OwnLoss(items is not None, balance, self.is_chunked) if "labels" in arguments else None
        # The chunked loss is tiled too, so our head may exceed it only by what packing frees.
        request = Request(
            extras=frozenset({"entropy", "top_token"}), spare_bytes=0 if self.is_chunked else math.inf
        )
        scored = Scoring(
            self.assumptions,
            self.model,
            inputs | {"output_router_logits": balance is not None},
            self.labels,
            request,
            everywhere=releases.has(releases.SFT_ENTROPY_OF_ALL_TOKENS),
            own_loss=own_loss,
        ).run()
        if scored is None:
            return steps.stock_pass(self.assumptions.trainer, lambda: self.model(**arguments))
        following = nn.functional.pad(self.labels[:, 1:], (0, 1), value=IGNORED)
        counted, aux_loss = following != IGNORED, scored.scores.aux_loss
        tables = scored.tables | {"log_probs": scored.tables["log_probs"].masked_fill(~counted, 0.0)}
        output = _Output(aux_loss=aux_loss)
        if self.is_chunked:
            output.update(
                num_valid_tokens=counted.sum(),
                num_correct_tokens=(tables["top_token"] == following).sum(),
                entropy_sum=tables["entropy"].detach().sum(),
            )
        else:
            output["logits"] = self._logits(dataclasses.replace(scored, tables=tables), following, inputs)
        if "labels" in arguments:
            total = -tables["log_probs"].sum()
            divisor = torch.as_tensor(items if scored.divides_by_items else counted.sum()).to(total.device)
            # With no label at all the chunked loss is zero, and the model's own is NaN.
            output["loss"] = total / (divisor.clamp(min=1) if self.is_chunked else divisor)
            if balance is not None and aux_loss is not None:
                output["loss"] = output["loss"] + balance * aux_loss.to(total.device)
        return output

    def _balance(self, inputs: Inputs) -> float | None:
        """The weight of the experts' balancing loss, if it is on. The probe verifies it."""
        language_model = unwrap(self.model)
        config = language_model.config.get_text_config()
        if not inputs.get("output_router_logits", getattr(config, "output_router_logits", False)):
            return None
        in_config = getattr(config, "router_aux_loss_coef", 0.0)
        # A model copies it when it is made, and TRL may change the config after that.
        return in_config if self.is_chunked else getattr(language_model, "router_aux_loss_coef", in_config)

    def _logits(self, scored: Scored, following: Tensor, inputs: Inputs) -> LazyLogits:
        """With a slot for each place, because equal tokens can be labelled in one row and not in another."""
        flat = functools.partial(nn.functional.pad, pad=(1, 0))
        values = {name: flat(table.flatten()) for name, table in scored.tables.items()}
        slots = torch.arange(1, following.numel() + 1, device=following.device).view_as(following)
        scores = dataclasses.replace(scored.scores, values=values, slots=slots)
        real = calls.Call(self.assumptions, self.model, inputs, Request()).real_logits()
        return LazyLogits(scores, slots, flat(following.clamp(min=0).flatten()), 1.0, real)
