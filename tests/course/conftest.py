from pathlib import Path

import pytest

from course.__main__ import main


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MAKELEVEL", "1")
    return Path("my_engine.py")


@pytest.fixture
def run(capsys):
    """Runs `make course` with these arguments, and returns what it printed."""

    def run(*arguments, status=0):
        assert main(list(arguments)) == status
        return capsys.readouterr().out

    return run
