"""Whatever the index, the network or the disk does, the answer is right or the status is 3 with the cause."""

import base64
import errno
import multiprocessing
import os
import random
import signal
import threading
import time
import zlib

import pytest

from compat.commands import finish
from compat.index_server import wheel
from regraft_compat import parallel
from regraft_compat.claims import evaluation
from regraft_compat.cli import shared

CONFIG = """
[tool.regraft]
packages.lib = {}
pins = [{ symbol = "lib.kept" }, { symbol = "lib.lost", window = "<2" }]
"""
FILES = {"1.0": {"lib/__init__.py": "kept = lost = 1"}, "2.0": {"lib/__init__.py": "kept = 1"}}
BALLAST = {"lib/weights.bin": random.Random(0).randbytes(5 << 20)}  # makes a wheel large


@pytest.fixture(autouse=True)
def _configured(project):
    project.require("lib", config=CONFIG)


@pytest.fixture(params=["small", "large"])
def size(request, index):
    for version, files in FILES.items():
        index.publish("lib", version, files | (BALLAST if request.param == "large" else {}))
    return request.param


@pytest.fixture
def _published(index):
    for version, files in FILES.items():
        index.publish("lib", version, files)


def assert_right(outcome):
    assert outcome.status == 0, outcome
    assert outcome.statuses("lib.kept") == {"1.0": "ok", "2.0": "ok"}
    assert outcome.statuses("lib.lost") == {"1.0": "ok", "2.0": "expected"}


def assert_undetermined(outcome, cause):
    assert outcome.status == 3, outcome
    assert cause in outcome.stdout
    assert not outcome.with_status("ok")


def stall(handler):
    handler.server.closing.wait(60)
    return True


def cut_off(handler):
    handler.close_connection = True
    return handler.reply(200, b"PK", {"Content-Length": 100})


def corrupt(handler):
    content = bytearray(handler.server.archives[handler.name])
    content[47] ^= 0xFF  # inside the first file's data
    return handler.send_archive(bytes(content))


FAULTS = {
    "HTTP 503": lambda handler: handler.reply(503),
    "HTTP 429": lambda handler: handler.reply(429, headers={"Retry-After": 0}),
    "timed out": stall,
    "cut off": cut_off,
    "corrupt": corrupt,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_lasting_fault_is_named_and_leaves_the_cache_sound(project, index, size, cause):
    index.fault = lambda handler: handler.is_archive and FAULTS[cause](handler)
    outcome = project.run("check", "--timeout", 0.4 if cause == "timed out" else 30)
    assert_undetermined(outcome, "hash" if (cause, size) == ("corrupt", "small") else cause)
    index.fault = lambda handler: False
    assert_right(project.run("check"))


@pytest.mark.parametrize("cause", ["HTTP 503", "HTTP 429", "cut off", "corrupt"])
def test_a_passing_fault_is_retried(project, index, size, cause):
    index.fault = lambda h: h.is_archive and index.requests.count(h.path) == 1 and FAULTS[cause](h)
    assert_right(project.run("check"))


@pytest.mark.usefixtures("_published")
def test_retry_after_is_obeyed_within_reason(project, index):
    times = []
    index.fault = lambda h: (
        times.append(time.monotonic()) or (len(times) == 1 and h.reply(429, headers={"Retry-After": 1}))
    )
    assert_right(project.run("check"))
    assert times[1] - times[0] >= 1
    index.fault = lambda handler: handler.reply(429, headers={"Retry-After": 86400})
    assert_undetermined(project.run("check", "--cache-dir", "fresh"), "retry after 86400")


@pytest.mark.parametrize(
    ("listed", "cause"), [({"hashes": {"sha256": "0" * 64}}, "hash"), ({"size": 10}, "size")]
)
def test_an_archive_that_is_not_as_listed_is_refused(project, index, listed, cause):
    index.publish("lib", "1.0", FILES["1.0"], **listed)
    assert_undetermined(project.run("check"), cause)


@pytest.mark.parametrize("html_only", [False, True])
@pytest.mark.parametrize("ranges", [False, True])
def test_any_kind_of_server_will_do(project, index, size, html_only, ranges):
    index.html_only, index.ranges = html_only, ranges
    assert_right(project.run("check"))
    if size == "large":
        assert index.sent < 300_000 if ranges else index.sent < 11 << 20


def test_yanked_releases_and_pre_releases_are_left_out_and_sdists_are_read(project, index):
    index.publish("lib", "1.0", FILES["1.0"], source_only=True)
    index.publish("lib", "1.5", {"lib/__init__.py": ""}, yanked="broken")
    index.publish("lib", "2.0rc1", {"lib/__init__.py": ""})
    index.publish("lib", "2.0", FILES["2.0"])
    assert_right(project.run("check"))
    assert project.run("check", "--against", "lib=1.5").status == 1


@pytest.mark.usefixtures("_published")
def test_without_the_index_only_the_cache_answers(project, index):
    assert_undetermined(project.run("check", "--offline"), "--offline")
    assert not index.requests
    assert_right(project.run("check"))
    index.fault = lambda handler: handler.reply(500)
    assert_right(project.run("check", "--offline"))
    assert_right(stale := project.run("check"))
    assert "cached list" in stale.stderr
    assert project.run("check", "--strict").status == 3
    assert_undetermined(project.run("check", "--cache-dir", "fresh"), "HTTP 500")


def test_a_page_that_lists_nothing_is_no_pass(project, index):
    index.fault = lambda handler: handler.reply(200, b"<h1>Sign in</h1>", {"Content-Type": "text/html"})
    assert_undetermined(project.run("check"), "lists no release")


@pytest.mark.usefixtures("_published")
def test_a_warm_run_fetches_only_the_page_and_still_sees_a_new_release(project, index):
    project.run("check")
    index.requests.clear()
    assert_right(project.run("check"))
    assert index.requests == ["/simple/lib/"]
    index.publish("lib", "3.0", {"lib/__init__.py": ""})
    assert project.run("check").statuses("lib.kept")["3.0"] == "broken"


def test_a_full_disk_costs_only_the_cache(project, size, monkeypatch):
    def full(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", full)
        assert_right(outcome := project.run("check"))
    assert "No space left" in outcome.stderr
    assert not [path for path in project.cache.rglob("*") if path.is_file()]


def test_a_damaged_cache_heals(project, size):
    project.run("check")
    for spared in ((), ("listings",)):
        for path in project.cache.rglob("*"):
            if path.is_file() and path.parent.name not in spared:
                path.write_bytes(path.read_bytes()[:40])
        assert_right(project.run("check"))


def publish_many(index):
    for minor in range(30):
        index.publish("lib", f"1.{minor}", {"lib/__init__.py": f"kept = lost = {minor}"})


def test_ctrl_c_ends_the_run_at_once_and_the_next_one_works(project, index):
    publish_many(index)
    waiting = threading.Event()
    index.fault = lambda handler: handler.is_archive and (waiting.set() or stall(handler))
    process = project.start(
        "check", "--timeout", 600, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert waiting.wait(120)
    process.send_signal(signal.SIGINT)
    assert_undetermined(outcome := finish(process), "interrupted")
    assert "Traceback" not in outcome.stderr
    index.fault = lambda handler: False
    assert project.run("check").status == 0


def test_a_worker_that_stalls_or_dies_is_given_up(monkeypatch):
    assert list(parallel.in_processes(os._exit, [1, 1], 2)) == []
    outcomes = parallel.in_processes(time.sleep, [0, 600, 600], 2)
    assert next(outcomes) is None
    monkeypatch.setattr(parallel, "_PATIENCE_S", 0.2)
    assert list(outcomes) == []
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers_answer", [True, False])
def test_the_parent_evaluates_only_what_the_workers_leave(project, index, monkeypatch, workers_answer):
    publish_many(index)
    monkeypatch.setattr(shared, "usable_processes", lambda: 2)
    if workers_answer:
        monkeypatch.delattr(evaluation.Evaluator, "_evaluate")
    else:
        monkeypatch.setattr(evaluation, "in_processes", lambda *_: ())
    assert len(project.run("check").with_status("ok")) == 60


def test_two_runs_share_a_cache_and_each_keeps_to_eight_requests(project, index):
    publish_many(index)
    outcomes = [finish(process) for process in [project.start("check"), project.start("check")]]
    assert [len(outcome.with_status("ok")) for outcome in outcomes] == [60, 60]
    index.delay, index.most_in_flight = 0.3, 0
    assert project.spawn("check", "--cache-dir", "fresh").status == 0
    assert 1 < index.most_in_flight <= 8


@pytest.mark.usefixtures("_published")
@pytest.mark.parametrize("password", ["s3cret%40", "s3cret-wrong"])
def test_credentials_are_used_but_never_printed_or_stored(project, index, password):
    index.authorization = "Basic " + base64.b64encode(b"alice:s3cret@").decode()
    outcome = project.run("check", "--index-url", index.url.replace("//", f"//alice:{password}@"))
    assert_undetermined(outcome, "HTTP 401") if "wrong" in password else assert_right(outcome)
    stored = [path for path in project.cache.rglob("*") if path.is_file() and path.parent.name != "archives"]
    everything = (
        outcome.stdout + outcome.stderr + "".join(zlib.decompress(p.read_bytes()).decode() for p in stored)
    )
    assert "s3cret" not in everything and "alice" not in everything


@pytest.mark.usefixtures("_published")
@pytest.mark.parametrize("setting", ["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "pip.conf", "uv.toml"])
def test_the_index_comes_from_the_installers_settings(project, index, monkeypatch, setting):
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_CONFIG_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf" if setting == "pip.conf" else os.devnull)
    texts = {
        "pip.conf": f"[global]\nindex-url = {index.url}",
        "uv.toml": f"[[index]]\nurl = '{index.url}'\ndefault = true",
    }
    project.write({setting: texts[setting]}) if setting in texts else monkeypatch.setenv(setting, index.url)
    del project.options[2:]
    assert_right(project.run("check"))


@pytest.mark.parametrize("source_only", [False, True])
@pytest.mark.parametrize(
    ("entry", "length", "cause"),
    [("../../../outside.py", 1, "escapes"), ("lib/big.py", 17 << 20, "exceeds the limit")],
)
def test_a_dangerous_archive_is_refused(project, index, source_only, entry, length, cause):
    files = FILES["1.0"] | {entry: b"#" * length}
    index.publish("lib", "1.0", files, source_only=source_only)
    assert_undetermined(project.run("check"), cause)
    project.write({"local.whl": wheel("lib", "1.0", files)})
    assert_undetermined(project.run("check", "--against", "lib=local.whl"), cause)


def test_an_unparsable_upstream_file_is_named_and_the_rest_goes_on(project, index):
    index.publish("lib", "1.0", {"lib/__init__.py": "from .new import lost\nkept = 1", "lib/new.py": "def ("})
    outcome = project.run("check")
    assert (outcome.status, outcome.statuses("lib.kept")) == (3, {"1.0": "ok"})
    assert "lib/new.py cannot be parsed" in outcome.with_status("unknown")[0]["message"]
