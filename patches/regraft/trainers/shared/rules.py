"""Rules that the trainers have in common."""

from regraft.rewriting import ENTRY, Rule
from regraft.upstream.releases import FUSED_HEAD, LIGER_SWITCHES

_LAZY = ("logits", "aux_loss")
_READERS = {
    "log_probs": "selective_log_softmax",
    "labelled_log_probs": "selective_log_softmax",
    "entropy": "entropy_from_logits",
    "both": "selective_log_softmax_and_entropy",
}


def model_call(
    name: str,
    target: str,
    version_range: str,
    anchor: str,
    hook: str,
    hits: int | None = 1,
    offers: tuple[str, ...] = _LAZY,
) -> Rule:
    return Rule(
        name=name,
        target=target,
        version_range=version_range,
        anchor=anchor,
        replacement=f"_regraft.{hook}",
        hits=hits,
        offers=offers,
        why="Score packed rows with the tiled head.",
    )


def fused_call(name: str, target: str, model: str, hook: str, *extras: str) -> Rule:
    """A call of TRL's own head, from which log-probs and the `extras` are read."""
    anchor = f"{model}($*inputs, fused_lm_head=True)"
    return model_call(name, target, FUSED_HEAD, anchor, hook, None, ("log_probs", *extras))


def reader(name: str, target: str, version_range: str, value: str) -> Rule:
    return Rule(
        name=name,
        target=target,
        version_range=version_range,
        anchor=f"{_READERS[value]}($*arguments)",
        replacement=f"_regraft.shared.{value}({_READERS[value]}, $*arguments)",
        hits=None,
        why="The tiled head has computed this already; the logits themselves do not exist.",
    )


def liger_notices(patch: str, trainer: str) -> tuple[Rule, ...]:
    return tuple(
        Rule(
            name=f"{patch}-{switch.replace('_', '-')}",
            target=f"{trainer}.compute_loss",
            version_range=version_range,
            anchor=ENTRY,
            replacement=f'_regraft.shared.announce_liger("{patch}", self)',
            why="With this option the loss never reaches the patched calls, which the user should know.",
        )
        for switch, version_range in LIGER_SWITCHES.items()
    )
