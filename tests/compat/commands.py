"""Run the commands as a user does, and read what they print."""

import gc
import json
import subprocess
import sys
from dataclasses import dataclass

from click.testing import CliRunner

from compat.index_server import as_bytes
from regraft_compat.cli import main


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def statuses(self, pin):
        return {r["version"]: r["status"] for r in self.json["results"] if r["pin"] == pin}

    def with_status(self, status):
        return [result for result in self.json["results"] if result["status"] == status]


class Project:
    """A folder in which the commands run, with a cache and an index of its own."""

    def __init__(self, folder, cache, index_url):
        self.folder, self.cache = folder, cache
        self.options = ["--cache-dir", str(cache), *(["--index-url", index_url] if index_url else [])]
        folder.mkdir()

    def write(self, files):
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(as_bytes(content))

    def require(self, *requirements, config=""):
        table = f'[project]\nname = "app"\ndependencies = {json.dumps(requirements)}\n'
        self.write({"pyproject.toml": table + as_bytes(config).decode()})

    def run(self, command, *arguments, form="json"):
        thresholds = gc.get_threshold()
        words = [command, *self.options, "--format", form, *map(str, arguments)]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        gc.set_threshold(*thresholds)
        return Outcome(result.exit_code, result.stdout, result.stderr)

    def start(self, command, *arguments, **popen):
        words = [
            sys.executable,
            "-m",
            "regraft_compat",
            command,
            *self.options,
            "--format",
            "json",
            *map(str, arguments),
        ]
        return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen)

    def spawn(self, command, *arguments, **popen):
        return finish(self.start(command, *arguments, **popen))


def finish(process):
    stdout, stderr = process.communicate(timeout=600)
    return Outcome(process.returncode, stdout, stderr)
