"""All that the rest of regraft needs to know of a trainer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from regraft.core.outcomes import is_applied, waiting
from regraft.rewriting import Patch
from regraft.upstream import attributes, releases, sources


class UserCode(Enum):
    """Where, besides overrides, a user's code can see what an optimization changes."""

    IN_LAYERS = auto()  # a hook or a wrapper that sees hidden states
    AT_HEAD = auto()  # one that sees logits
    ON_GRADIENTS = auto()  # a hook on a weight
    BETWEEN_MICRO_BATCHES = auto()  # a callback, a wrapper around the backward pass, or a loop of their own
    AROUND_GENERATE = auto()
    TWICE_DIFFERENTIATING = auto()  # a method that asks for `create_graph`


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """Work that stock does and regraft leaves out, and what must be true for the run to stay stock's.

    A name that a release does not have is passed over; if a later release defines it, that is a change.
    In `methods` and `alone`, `name()` stands for the statements anywhere in the class that call `name`,
    `.name` for a function in its module, and `sources.HOOKS` for the hooks and callbacks that TRL adds.
    After a change to either, run `nox -s tables`.
    """

    name: str  # as the subject of a sentence
    patch: str  # the patch that applies it
    methods: tuple[str, ...]  # it relies on the source of these, and of all that they call
    alone: tuple[str, ...] = ()  # and on the source of these, but not on what they call
    overrides: tuple[str, ...] = ()  # void if the user replaces one of these, or a method that they call
    voided_by: tuple[UserCode, ...] = ()
    version_range: str = ""  # the releases of TRL on which it saves anything
    events: tuple[str, ...] = ()  # its patch counts one of these when it runs, if it does not always
    of_reward_models: bool = False  # rather than of the model in training


@dataclass(frozen=True, kw_only=True)
class TrainerSpec:
    title: str  # as in TRL's class names
    patches: tuple[Patch, ...]  # one has the trainer's name, and rules for all of `version_range`
    version_range: str = ""  # the releases of TRL that it is patched on. On the others it is stock
    head: Optimization  # without it, a call of the model is stock's. `packing`, if the head is not regraft's
    packing: Optimization
    shared_passes: Optimization | None = None  # without it, each micro-batch has passes of its own
    spare_memory: Optimization | None = None  # without it, an update stays at stock's size
    other_optimizations: tuple[Optimization, ...] = ()
    columns: tuple[str, ...]  # of its data, beside the prompt
    samples: bool = False  # it generates its own completions, and has the patch NAME-rollouts
    has_rewards: bool = False  # it samples a group for each prompt, and reward functions score them
    tools_since: str | None = None  # the first release of TRL in which its rollouts can call tools
    always_rescores: bool = False  # it scores its samples before training on them, whatever its settings
    classifies: bool = False  # its model gives a score, not logits
    has_reference: bool = True
    has_teacher: bool = False  # a frozen `teacher_model` reads the rows too
    # Of its config, where they are not those of `regraft plan`'s settings.
    defaults: Mapping[str, object] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        return self.title.lower()

    @property
    def optimizations(self) -> tuple[Optimization, ...]:
        """Each after those that it needs."""
        own = self.head, self.packing, self.shared_passes, self.spare_memory, *self.other_optimizations
        return tuple(dict.fromkeys(filter(None, own)))

    @property
    def rollouts(self) -> Optimization:
        """The faster decoder of a trainer that samples."""
        return next(each for each in self.optimizations if each.patch == f"{self.name}-rollouts")

    @property
    def trainer_class(self) -> str:
        return f"{self.title}Trainer"

    @property
    def config_class(self) -> str:
        return f"{self.title}Config"

    @property
    def target(self) -> str:
        """The class's dotted name. Its methods may be found in a base class."""
        return f"trl.trainer.{self.name}_trainer.{self.trainer_class}"

    def unvalidated(self, optimization: Optimization) -> str | None:
        """For the report: where the installed TRL differs from what this optimization was validated on."""
        if names := sources.unvalidated(self.target, optimization.methods, optimization.alone):
            return f"the source of {', '.join(names)} in this TRL is that of no validated release"
        return None

    def unvalidated_optimizations(self) -> list[Optimization]:
        """Those that need the release trial. Their patches fit this TRL, and are not disabled."""
        wanted = (each for each in self.optimizations if is_applied(each.patch) or each.patch in waiting)
        return [each for each in wanted if releases.has(each.version_range) and self.unvalidated(each)]

    def first_of(self, patch: Patch) -> Optimization | None:
        """The optimization without which a patch does nothing."""
        return next((each for each in self.optimizations if each.patch == patch.name), None)

    def missing_attributes(self) -> tuple[str, ...]:
        """What regraft reads and this TRL lacks. None of the trainer's patches may then be applied."""
        config = f"trl.trainer.{self.name}_config.{self.config_class}"
        return attributes.missing(self.target) + attributes.missing(config)
