"""The release trial: which of a trainer's optimizations give stock's run on the installed TRL?

As a program, it reads a JSON list of settings and writes a verdict for each into the current folder.
"""

import contextlib
import dataclasses
import gc
import importlib
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from regraft.core import files
from regraft.core.changes import overriding
from regraft.engine.scoring import cost_model, headroom
from regraft.features.release_trial import hooks, store
from regraft.features.release_trial.settings import Settings
from regraft.trainers import TRAINERS
from regraft.trainers.shared import steps
from regraft.trainers.shared.verdict import OnTrial, Verdict
from regraft.trainers.spec import Optimization
from regraft.trials.case import Case
from regraft.trials.comparing import differences
from regraft.trials.training import Run, build, measure, with_reward_model
from regraft.upstream import releases

_NOISE = 0.02  # on the trained weights, so that no adapter is zero and the policy is not its reference
_LIMITS = {"max_length": 30, "max_prompt_length": 20}  # which cut the longest rows


def judge(settings: Settings) -> Verdict:
    """Raises whatever stops stock from training."""
    spec, trial = TRAINERS[settings.trainer], _Trial(settings)
    every = [each for each in spec.optimizations if releases.has(each.version_range)]
    verdict, on = Verdict(), every
    while difference := trial.difference(on):
        if (found := trial.culprit(on, difference)) is None:
            return Verdict(off={each.name: f"in the trial {difference}" for each in every})
        verdict.off[found[0].name] = f"in the trial {found[1]}"
        on = [each for each in on if each is not found[0]]
    for each in on:
        if each.name not in trial.exercised:
            if each is spec.head:
                verdict.off[each.name] = f"the trial ran without it{trial.why_stock}"
        elif settings.untried and each.overrides and spec.unvalidated(each):  # it relies on the loss's terms
            verdict.off[each.name] = f"the trial cannot try {settings.untried}"
        else:
            verdict.kept.append(each.name)
    return verdict


def cases(settings: Settings) -> list[Case]:
    """Between them they take every optimization, with ragged rows and several micro-batches a step."""
    spec = TRAINERS[settings.trainer]
    config_class = getattr(importlib.import_module("trl"), spec.config_class)
    fields = {each.name: each for each in dataclasses.fields(config_class)}
    options = ({"beta": fields["beta"].default} if "beta" in fields else {}) | settings.options
    for name, most in {"ref_model_sync_steps": 1, "pad_to_multiple_of": 8}.items():
        if isinstance(value := options.get(name, getattr(fields.get(name), "default", None)), int):
            options[name] = min(value, most)
    base = Case(spec.name, lora=settings.adapter is not None, options=options)
    if settings.has_experts:
        base = base.but(model_type="mixtral", traits={"output_router_logits": not spec.samples})
    limits = {name: value for name, value in _LIMITS.items() if name in fields}
    # Two levels of reward tie often. Micro-batches of two rows split each group.
    first = base.but(batch=2, accumulation=4, reward_levels=2, evaluate=not spec.samples)
    first = first.with_options(gradient_checkpointing=True, **limits)
    second = base.but(chat=True, seed=1, evaluate=spec.samples)
    if spec.has_rewards:  # with no ties, and off policy in its second step
        second = second.but(reward_levels=1000).with_options(steps_per_generation=2 * second.accumulation)
    return [first, second]


class _Trial:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._spec = settings, TRAINERS[settings.trainer]
        self._stock = [self._train(case, None) for case in cases(settings)]
        self.exercised: set[str] = set()  # by the last runs that all agreed
        self.why_stock = ""

    def difference(self, on: Sequence[Optimization]) -> str | None:
        """How the run differs from stock's with just these optimizations, if it does."""
        exercised: set[str] = set()
        for stock in self._stock:
            if found := self._difference_from(stock, on, exercised):
                self._stock.sort(key=lambda run: run is not stock)  # `culprit` repeats this one
                return found
        self.exercised = exercised
        return None

    def culprit(self, on: list[Optimization], difference: str) -> tuple[Optimization, str] | None:
        """The first whose addition makes the run differ, by bisection. None if it differs without any."""
        good, bad = -1, len(on)  # how many of them are known to agree, and to differ
        while bad - good > 1:
            middle = (good + bad + 1) // 2
            if found := self._difference_from(self._stock[0], on[:middle], set()):
                bad, difference = middle, found
            else:
                good = middle
        return (on[bad - 1], difference) if bad else None

    def _difference_from(self, stock: Run, on: Sequence[Optimization], exercised: set[str]) -> str | None:
        off = {each.name: "it is not on trial" for each in self._spec.optimizations if each not in on}
        tried = OnTrial([each.name for each in on], off)
        try:
            patched = self._train(stock.case, tried)
        except Exception as error:  # our hooks meet code that they were not written for
            return f"it raised {type(error).__name__}: {error}".partition("\n")[0][:200]
        for each in on:
            counts = patched.report[each.patch].counts
            if each.name in tried.asked and (not each.events or any(map(counts.get, each.events))):
                exercised.add(each.name)
        notes = (note for note in patched.report[self._spec.name].notes if note.startswith("tier: stock"))
        self.why_stock = next(notes, "").removeprefix("tier: stock") or self.why_stock
        return next(iter(differences(stock, patched)), None)

    def _train(self, case: Case, tried: OnTrial | None) -> Run:
        ready = with_reward_model(case) if case.spec.has_rewards and case.chat else case
        if self._settings.adapter not in (None, "LORA"):
            ready = ready.but(lora=False, arguments={**ready.arguments, **self._other_adapter()})
        with contextlib.ExitStack() as stack:
            stack.enter_context(overriding(hooks, "on_trial", tried))
            # A CPU never finds that a joint pass pays, and a GPU mostly does.
            stack.enter_context(mock.patch.object(cost_model.Sizes, "joins", lambda *_: case.chat))
            if (
                not case.chat
            ):  # and it has no spare memory. This is enough to join some micro-batches, not all
                stack.enter_context(mock.patch.object(steps, "has_spare_memory", lambda _: True))
                stack.enter_context(mock.patch.object(headroom, "most_tokens", lambda _, stock: 2 * stock))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            run = build(ready, Path(folder), patched=tried is not None)
            generator = torch.Generator().manual_seed(case.seed)
            for weight in run.trainer.model.parameters():
                if weight.requires_grad and weight.is_floating_point():
                    weight.data += _NOISE * torch.randn(weight.shape, generator=generator)
            return dataclasses.replace(measure(run), case=case)

    def _other_adapter(self) -> dict[str, object]:
        kind = importlib.import_module("peft").PEFT_TYPE_TO_CONFIG_MAPPING[self._settings.adapter]
        wanted = {"target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 4, "r": 4}
        wanted["task_type"] = "SEQ_CLS" if self._spec.classifies else "CAUSAL_LM"
        known = {each.name for each in dataclasses.fields(kind)}
        config = kind(**{name: value for name, value in wanted.items() if name in known})
        has_reference_model = self._spec.has_reference and not self._spec.samples
        return {"peft_config": config} | ({"ref_model": None} if has_reference_model else {})


def main() -> None:
    gc.freeze()  # or each collection walks all that torch and transformers have imported
    for number, fields in enumerate(json.load(sys.stdin)):
        verdict = judge(Settings(**fields))
        with files.replacing(Path(f"{number}.json").resolve()) as file:
            file.write(store.serialised(verdict).encode())


if __name__ == "__main__":
    main()
