"""Give a trainer its verdict: the stored one, or that of a new trial. All ranks get the first one's."""

import sys
from collections import defaultdict
from dataclasses import dataclass

from accelerate.utils import broadcast_object_list

from regraft.core import caps, notices, outcomes, state
from regraft.features import kinds
from regraft.features.release_trial import child, store
from regraft.features.release_trial import settings as run_settings
from regraft.features.release_trial.rules import TRIAL
from regraft.features.release_trial.settings import Settings
from regraft.trainers import TrainerSpec
from regraft.trainers.shared import verdict as verdicts
from regraft.trainers.shared.verdict import OnTrial, Verdict
from regraft.upstream import releases
from regraft.upstream.trainers import Trainer

on_trial: OnTrial | None = None  # set in the trial's own process


@dataclass
class _Settled:
    settings: Settings | None = None  # of the verdict in force


def settle(trainer: Trainer) -> None:
    if (spec := kinds.of_trainer(trainer)) is None:
        return
    if on_trial is not None:
        _put_in_force(spec, trainer, on_trial)
    elif spec.unvalidated_optimizations():
        settings, settled = _settings(spec, trainer), state.part(trainer.accelerator, _Settled)
        if settled.settings != settings:
            is_main = trainer.accelerator.is_main_process
            [(verdict, is_new)] = broadcast_object_list([_stored_or_new(spec, settings) if is_main else None])
            _put_in_force(spec, trainer, verdict)
            _tell(spec, verdict, is_new, is_main)
            settled.settings = settings


def _settings(spec: TrainerSpec, trainer: Trainer) -> Settings:
    has_tools = any(vars(trainer).get(name) for name in ("tools", "environment_factory", "rollout_func"))
    columns = getattr(trainer.train_dataset, "column_names", None)  # a stream may not know them
    may_show = has_tools or columns is None or any("image" in name for name in columns)
    has_images = may_show and hasattr(trainer.processing_class, "image_processor")
    has_several_teachers = len(vars(trainer).get("teacher_models", ())) > 1
    return run_settings.of(spec, trainer.args, trainer.model, has_tools, has_images, has_several_teachers)


def _stored_or_new(spec: TrainerSpec, settings: Settings) -> tuple[Verdict, bool]:
    if settings.has_images:
        return child.nothing_kept(settings, "the trial cannot try images"), False
    if stored := store.read(settings):
        return stored, False
    _say(
        f"trl {releases.installed()} has code that no validated release has, so a trial now trains "
        f"{spec.title} on a tiny model, with and without regraft. That takes about half a minute, once."
    )
    return child.run([settings])[0], True


def _put_in_force(spec: TrainerSpec, trainer: Trainer, verdict: Verdict) -> None:
    verdicts.assign(trainer, verdict)
    for patch in spec.patches:
        if patch.name in outcomes.waiting and (first := spec.first_of(patch)):
            if first.name in verdict.kept:
                outcomes.waiting.pop(patch.name)()
            elif reason := verdict.off.get(first.name):
                outcomes.outcomes[patch.name] = "refused", f"{spec.unvalidated(first)}, and {reason}"


def _tell(spec: TrainerSpec, verdict: Verdict, is_new: bool, is_main: bool) -> None:
    if verdict.kept:
        notices.note(TRIAL.name, f"{spec.title} gave stock's run with: {', '.join(verdict.kept)}")
    by_reason = defaultdict(list)
    for each in spec.optimizations:  # a patch that is disabled or does not fit has had its own message
        if each.name in verdict.off and (outcomes.is_applied(each.patch) or each.patch in outcomes.waiting):
            by_reason[verdict.off[each.name]].append(each.name)
    losses = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
    text = (
        f"on this trl {releases.installed()}, the release trial turned off in {spec.title}: {losses}. "
        f"{'The rest gave the same run, and is on. ' * bool(verdict.kept)}"
        f"For full speed, install a published, unedited release within 'trl{caps.supported()['trl']}'"
    )
    if not losses and is_new and is_main:
        _say(f"the trial gave the same run, so these are on in {spec.title}: {', '.join(verdict.kept)}.")
    elif losses and (notices.strict() or text not in notices.notes[TRIAL.name]):
        notices.note(TRIAL.name, text)
        if is_main or notices.strict():  # an error must end every rank
            notices.announce(text)


def _say(line: str) -> None:
    """Not by the logger, which shows only warnings until it is set up."""
    print(f"regraft: {line}", file=sys.stderr, flush=True)
