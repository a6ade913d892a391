"""`async_grpo_prefetch`: sample the next generation batch while the last step before it trains."""

import functools
import math
import random
from typing import TypedDict

from regraft.core import notices
from regraft.features.controls import trainer_copy
from regraft.features.controls.background import BackgroundTask, SideChannel
from regraft.features.controls.prompts import Example
from regraft.features.controls.sampling import Group, Sampler, log
from regraft.features.controls.snapshot import Snapshot
from regraft.features.controls.upcoming import Lookahead
from regraft.upstream.trainers import GRPOTrainer


class Prefetched(TypedDict):
    groups: list[Group]
    step: int  # optimizer steps that the sampling policy had taken
    metrics: dict[str, list[float]]
    tokens: int


class Prefetcher:
    """Lives for one call of `train`."""

    def __init__(
        self, trainer: GRPOTrainer, sampler: Sampler, scores_reference: bool, saved: Prefetched | None
    ) -> None:
        self.lookahead = Lookahead()
        self._trainer, self._sampler, self._scores_reference = trainer, sampler, scores_reference
        self._ready = saved
        self._task: BackgroundTask[Prefetched] | None = None
        self._clone: GRPOTrainer | None = None
        self._snapshot: Snapshot | None = None
        self._channel = SideChannel() if trainer.accelerator.num_processes > 1 else None

    def take(self, examples: list[Example]) -> list[Group]:
        trainer = self._trainer
        ready, self._ready = self.settle(), None
        # A resumed run may have another batch size than the one that left this batch.
        wanted = len(examples) * trainer.accelerator.num_processes // trainer.num_generations
        if ready is None or trainer.state.global_step - ready["step"] > 1 or len(ready["groups"]) != wanted:
            notices.count("controls-prefetch", "batches sampled in the foreground")
            ready = self._sample(self._new_clone(), examples)
        else:
            notices.count("controls-prefetch", "batches sampled in the background")
        trainer.state.num_input_tokens_seen += ready["tokens"]
        for name, values in ready["metrics"].items():
            trainer._metrics["train"][name].extend(values)
        trainer._metrics["train"]["num_tokens"] = [trainer.state.num_input_tokens_seen]
        log(trainer, "stale_steps", trainer.state.global_step - ready["step"])
        if self._clone is not None:
            trainer_copy.show_completions(trainer, self._clone)
        return ready["groups"]

    def launch_if_due(self) -> None:
        """Called for each micro-batch, before it trains."""
        trainer, left_in_step = self._trainer, self.lookahead.advance()
        if self._task is not None:
            self._task.check()
        period = trainer.args.steps_per_generation * trainer.num_iterations
        distance = period - trainer._step % period  # in micro-batches, to the next generation
        steps_between = math.ceil(max(distance - left_in_step, 0) / trainer.args.gradient_accumulation_steps)
        is_needed = trainer.state.global_step + steps_between < trainer.state.max_steps
        if self._task or self._ready or steps_between > 1 or not is_needed:
            return
        loader, epoch = trainer.callback_handler.train_dataloader, int(trainer.state.epoch or 0)
        if (examples := self.lookahead.peek(distance, loader, epoch)) is None:
            return
        is_first_use = self._snapshot is None
        clone, accelerator = self._new_clone(), trainer.accelerator
        stream = random.Random(f"{trainer.args.seed}/{accelerator.process_index}/{self._sampler.batches}")
        work = functools.partial(self._sample, clone, examples)
        seed, samples_itself = stream.getrandbits(63), not trainer.use_vllm
        self._task = BackgroundTask(work, seed, accelerator.device, self._channel, samples_itself)
        if is_first_use:  # after a resume: probing a new model forks the trainer's random stream
            self.settle()

    def settle(self) -> Prefetched | None:
        """Wait until the background is idle, and return the batch that is ready, if any."""
        if self._task is not None:
            self._ready = self._task.wait()
            self._task = None
        return self._ready

    def close(self, *, failed: bool) -> None:
        # Other ranks would wait for a cancelled task, and vLLM would answer its requests in the next call.
        can_cancel = self._channel is None and (failed or not self._trainer.use_vllm)
        if self._task is not None and can_cancel:
            self._task.cancel()
        try:
            self.settle()
        except Exception:
            if not failed:  # else the error that stopped training is the one to see
                raise
        if self._channel is not None and not failed:
            self._channel.close()

    def _new_clone(self) -> GRPOTrainer:
        trainer = self._trainer
        if self._snapshot is None:
            self._snapshot = Snapshot(trainer.accelerator.unwrap_model(trainer.model), trainer.use_vllm)
        else:
            self._snapshot.refresh()
        self._clone = trainer_copy.make(
            trainer, self._snapshot.model, scores_reference=self._scores_reference
        )
        return self._clone

    def _sample(self, clone: GRPOTrainer, examples: list[Example]) -> Prefetched:
        before = clone.state.num_input_tokens_seen
        with trainer_copy.vllm_on_snapshot(self._trainer, clone):
            groups = self._sampler.sample(clone, examples)
        tokens = clone.state.num_input_tokens_seen - before
        return Prefetched(
            groups=groups,
            step=clone.state.global_step,
            metrics=dict(clone._metrics["train"]),
            tokens=tokens,
        )
