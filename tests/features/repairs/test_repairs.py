"""Most of these need an old TRL beside transformers 5.

nox -s smoke -- 0.22.2 --newest --tests tests/features/repairs/test_repairs.py
"""

import os
import subprocess
import sys

import pytest

from parity.checks import TRANSFORMERS, TRL
from regraft.features.repairs import rules

BROKEN = TRL.release <= (0, 27, 1) and TRANSFORMERS.release >= (5, 27)
only_where_broken = pytest.mark.skipif(not BROKEN, reason="this environment needs no repair")

IMPORT_TRAINERS = """
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer
from transformers.models.auto import modeling_auto
report = regraft.report()
print(*(name for name in report if report[name].state == "applied"))
print(hasattr(modeling_auto, "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES"))
"""


def python(script, **variables):
    return subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )


def test_importing_regraft_imports_nothing_heavy():
    done = python("import sys, regraft; print({'torch', 'trl', 'transformers', 'numpy'} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr


@only_where_broken
@pytest.mark.parametrize("first", ["import regraft", "import trl, regraft"])
def test_with_regraft_imported_the_trainers_import_and_only_repairs_apply(first):
    done = python(first + IMPORT_TRAINERS)
    assert done.stdout == "repair-availability repair-grpo repair-dpo repair-kto\nFalse\n", done.stderr


@only_where_broken
def test_without_the_repairs_they_do_not():
    done = python("import regraft" + IMPORT_TRAINERS, REGRAFT_DISABLE="repair")
    cause = "MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES" if TRL.release <= (0, 22, 2) else "No module named"
    assert done.returncode == 1 and cause in done.stderr.splitlines()[-1]


@only_where_broken
def test_doctor_names_the_versions_that_work_without_the_repairs():
    done = python("from regraft_compat.cli import main; main(['doctor'])", REGRAFT_DISABLE="repair")
    assert done.returncode == 1 and "pip install transformers==4." in done.stdout, done.stdout + done.stderr


@pytest.mark.skipif(
    BROKEN or (TRL.release <= (0, 28, 0) and TRANSFORMERS.major > 4), reason="they are needed"
)
def test_a_sound_environment_gets_no_repair():
    import regraft

    report = regraft.patch()
    assert {report[repair.name].state for repair in rules.PATCHES} == {"not needed"}
