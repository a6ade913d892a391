"""In every smoke environment: `nox -s smoke -- --tests tests/compat/test_real_imports.py`."""

import subprocess
import sys
from pathlib import Path


def test_the_resolver_agrees_with_real_imports():
    script = Path(__file__).with_name("real_imports.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
