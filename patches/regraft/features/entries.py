"""The rule by which a feature hears that a method of transformers' Trainer begins."""

from regraft.rewriting import ENTRY, Rule


def on_entry(feature: str, method: str, call: str, why: str) -> Rule:
    return Rule(
        name=f"{feature}-{method.strip('_')}".replace("_", "-"),
        target=f"transformers.Trainer.{method}",
        version_range=">=4.52",
        anchor=ENTRY,
        replacement=f"_regraft.{feature}.{call}",
        why=why,
    )
