"""All that the rest of regraft needs to know of a trainer."""

from dataclasses import dataclass
from enum import Enum, auto

from regraft.core import caps
from regraft.rewriting import Patch
from regraft.upstream import attributes, bodies, releases


class UserCode(Enum):
    """Where, besides overrides, a user's code can see what a saving changes."""

    IN_LAYERS = auto()  # a hook or a wrapper that sees hidden states
    AT_HEAD = auto()  # one that sees logits
    ON_GRADIENTS = auto()  # a hook on a weight
    BETWEEN_MICRO_BATCHES = auto()  # a callback, a wrapper around the backward pass, or a loop of their own
    AROUND_GENERATE = auto()
    TWICE_DIFFERENTIATING = auto()  # a method that asks for `create_graph`


@dataclass(frozen=True, kw_only=True)
class Saving:
    """Work that stock does and regraft leaves out, and what must be true for the run to stay stock's.

    A name that a release does not have is passed over; if a later release defines it, that is a change.
    In `methods` and `alone`, `name()` stands for the statements anywhere in the class that call `name`,
    `.name` for a function in its module, and `bodies.HOOKS` for the hooks and callbacks that TRL adds.
    After a change to either, run `nox -s tables`.
    """

    name: str  # as the subject of a sentence
    patch: str  # which brings it
    methods: tuple[str, ...]  # it relies on TRL's bodies of these, and of all that they call
    alone: tuple[str, ...] = ()  # and on these bodies, but not on what they call
    overrides: tuple[str, ...] = ()  # void if the user replaces one of these, or a method that they call
    voided_by: tuple[UserCode, ...] = ()
    window: str = ""  # the releases of TRL on which it saves anything
    of_reward_models: bool = False  # rather than of the model in training


@dataclass(frozen=True, kw_only=True)
class TrainerSpec:
    title: str  # as in TRL's class names
    patches: tuple[Patch, ...]  # one has the trainer's name, and rules for every release in its window
    head: Saving  # without it, a call of the model is stock's
    packing: Saving
    other_savings: tuple[Saving, ...] = ()
    columns: tuple[str, ...]  # of its data, beside the prompt
    samples: bool = False  # it generates its own completions
    classifies: bool = False  # its model gives a score, not logits: `head` is then `packing`
    has_reference: bool = True

    @property
    def name(self) -> str:
        return self.title.lower()

    @property
    def window(self) -> str:
        """The releases of TRL that regraft has rules for. On the others the trainer is stock."""
        return releases.TRAINER_WINDOWS.get(self.title, "")

    @property
    def savings(self) -> tuple[Saving, ...]:
        """The first of each patch is the one without which that patch does nothing."""
        return tuple(dict.fromkeys((self.head, self.packing, *self.other_savings)))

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

    def untrained(self, saving: Saving) -> str | None:
        """Why the installed TRL may not be what this saving assumes."""
        if names := bodies.untrained(self.target, saving.methods, saving.alone):
            return (
                f"no release that regraft was trained on has this TRL's {', '.join(names)}. "
                f"Install a published release, unedited, within 'trl{caps.supported()['trl']}'"
            )
        return None

    def obstacle(self, patch: Patch) -> str | None:
        """Why a patch for this trainer must not be applied, even if its anchors match."""
        config = f"trl.trainer.{self.name}_config.{self.config_class}"
        if gone := attributes.missing(self.target) + attributes.missing(config):
            return f"this TRL has no {', '.join(gone)}"
        first = next((saving for saving in self.savings if saving.patch == patch.name), None)
        return self.untrained(first) if first else None
