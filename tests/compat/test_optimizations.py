"""What `check` says of code that optimizations rely on. These need the package index."""

import pickle
from dataclasses import replace
from pathlib import Path

import pytest
from tools.locks import locked_releases

from regraft.trainers import TRAINERS
from regraft_compat.checks import own_usage
from regraft_compat.checks.check import Result, scan_project
from regraft_compat.claims.validated import digests_by_optimization, optimizations_in
from regraft_compat.project.config import for_checking
from regraft_compat.sources.cache import Cache
from regraft_compat.sources.catalog import Access, Catalog

GRPO, DPO = "trl/trainer/grpo_trainer.py", "trl/trainer/dpo_trainer.py"


@pytest.fixture
def catalog(on_real_index):
    return Catalog(for_checking().packages, Access(cache_dir=Path(on_real_index.cache)))


@pytest.fixture
def edited(on_real_index, catalog):
    def check(*edits, version="1.20.0", of="1.20.0"):
        files = catalog.find("trl", of).open()
        texts = {path: content.decode() for path, content in files.read_many(files.paths)}
        for path, old, new in edits:
            assert old in texts[path]
            texts[path] = texts[path].replace(old, new, 1)
        on_real_index.write({f"copy/{path}": text for path, text in (texts | {"VERSION": version}).items()})
        return on_real_index.run("check", "--against", "trl=copy")

    return check


def test_a_changed_method_is_unknown_with_its_diff_and_its_optimizations(edited):
    line = "generate_every = self.args.steps_per_generation * self.num_iterations"
    newest = locked_releases()[-1]
    outcome = edited((GRPO, line, f"{line} * 2"), version=f"{newest}.1", of=newest)
    [result] = outcome.with_status("unknown")
    assert (outcome.status, result["pin"], result["above_cap"]) == (3, "savings:grpo", True)
    cause, doubted, *diff = result["message"].split("\n")
    assert cause.endswith(f"the nearest, trl {newest}, differs in GRPOTrainer._prepare_inputs")
    assert "regrouping" in doubted and "the tiled head" not in doubted
    assert [text.strip("+- ") for text in diff[2:] if text[0] in "+-"] == [line, f"{line} * 2"]
    fields = {key: result[key] for key in ("package", "version", "pin", "status", "message", "above_cap")}
    assert Result(**fields).is_warning(strict=False) and not Result(**fields).is_warning(strict=True)


def test_a_hook_that_trl_adds_is_unknown(edited):
    line = "        self._dist = DistributedBackend(self.accelerator)\n"
    outcome = edited((GRPO, line, f"{line}        self.model.lm_head.weight.register_hook(torch.sign)\n"))
    [result] = outcome.with_status("unknown")
    assert outcome.status == 3 and "regrouping" in result["message"]
    assert "+        self.model.lm_head.weight.register_hook(torch.sign)" in result["message"]


def test_an_attribute_that_is_renamed_in_one_place_is_a_guess(edited):
    outcome = edited((DPO, "self.ref_model = None", "self.reference = (\n    None)"))
    [result] = [each for each in outcome.with_status("unknown") if each["pin"] == "savings:attributes"]
    assert outcome.status == 3
    assert result["message"].startswith("ref_model, which regraft reads, may now be reference in trl.DPO")


@pytest.mark.parametrize("version", ["0.18.2", "1.0.0", "1.14.2", "1.20.0"])
def test_each_method_that_a_trainers_patch_rewrites_is_relied_on(catalog, version):
    release = catalog.find("trl", version)
    for spec in TRAINERS.values():
        found = digests_by_optimization(spec, release, catalog.cache)
        for patch in spec.patches:
            names = {
                name
                for optimization in found
                if optimization.patch == patch.name
                for name, _ in found[optimization]
            }
            targets = {rule.target for rule in patch.rules_for({"trl": version})}
            assert {target.partition("_trainer.")[2] for target in targets} <= names


def test_an_optimization_applies_where_its_patch_has_rules(catalog):
    spec = TRAINERS["dpo"]
    [patch] = spec.patches
    late = replace(spec, patches=(replace(patch, rules=patch.rules_for({"trl": "1.20.0"})),))
    assert optimizations_in(late, catalog.find("trl", "1.20.0")) == list(spec.optimizations)
    assert optimizations_in(late, catalog.find("trl", "0.18.2")) == []


def test_regrafts_own_usage_is_scanned_once_and_a_foreign_entry_runs_nothing(on_real_index, tmp_path):
    config, cache, scans = for_checking(), Cache(tmp_path, print), []

    def scan(config):
        scans.append(usage)
        return usage

    usage = own_usage.kept_if_own(config, Cache(Path(on_real_index.cache), print), scan_project)
    assert usage.uses
    assert own_usage.kept_if_own(config, cache, scan) == own_usage.kept_if_own(config, cache, scan) == usage
    assert len(scans) == 1

    class Foreign:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    cache.read = lambda kind, key: pickle.dumps(Foreign())
    assert own_usage.kept_if_own(config, cache, scan) == usage
    assert len(scans) == 2 and not (tmp_path / "ran").exists()
