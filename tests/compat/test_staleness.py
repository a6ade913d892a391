from regraft_compat.checks.staleness import is_stale, training_code


def test_a_result_is_stale_unless_this_code_made_it():
    assert not is_stale({"schema": 1, "regraft": training_code()})
    assert is_stale({"schema": 1, "regraft": "0" * 16})
    assert is_stale({"schema": 1})


def test_only_what_a_run_uses_counts(tmp_path):
    def code(name, engine, tool):
        (tmp_path / name / "tools").mkdir(parents=True)
        (tmp_path / name / "engine.py").write_bytes(engine)
        (tmp_path / name / "tools/bench.py").write_bytes(tool)
        return training_code(tmp_path / name)

    first = code("first", b"x = 1\n", b"y = 1\n")
    assert code("dressed", b'\xef\xbb\xbf"""Words."""\r\nx = (1)  # more\r\n', b"y = 2\n") == first
    assert code("edited", b"x = 2\n", b"y = 1\n") != first
