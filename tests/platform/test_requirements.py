"""The first command on a system that cannot work, and the `.venv` that make leaves. Stand-ins play those systems."""

import importlib.util
import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig

import pytest
from packaging.requirements import Requirement

from tests.processes import ROOT, posix_only

CHECK = "minidist/platform/requirements.py"
SYSTEMS = {
    "Python 3.11 or later": [(sys, "version_info", (3, 9, 6))],
    "Intel Mac": [(platform, "system", lambda: "Darwin"), (platform, "machine", lambda: "x86_64")],
    "Windows on ARM": [(sysconfig, "get_platform", lambda: "win-arm64")],
    "32-bit": [(sys, "maxsize", 2**31 - 1)],
}


@pytest.mark.parametrize("first", ["setup.py", "minidist/__init__.py"])
@pytest.mark.parametrize("named", SYSTEMS)
def test_a_system_that_cannot_work_is_named_in_one_sentence(monkeypatch, named, first):
    source = compile((ROOT / first).read_text(encoding="utf-8"), first, "exec")
    monkeypatch.chdir(ROOT)
    monkeypatch.delitem(sys.modules, "minidist.platform.requirements")
    monkeypatch.delattr("minidist.platform.requirements")
    with monkeypatch.context() as system, pytest.raises(SystemExit, match=named) as refusal:
        system.setattr(importlib.util, "find_spec", lambda name: None)
        for change in SYSTEMS[named]:
            system.setattr(*change)
        exec(source, {})
    assert ". " not in str(refusal.value)


def test_a_torch_that_somebody_built_for_such_a_system_is_used(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-arm64")
    assert runpy.run_path(str(ROOT / CHECK))["refusal"]() == ""


@pytest.mark.parametrize(("darwin", "is_pinned"), [(20, False), (22, False), (23, True), (25, True)])
def test_torch_is_pinned_only_on_a_macos_that_has_its_wheel(darwin, is_pinned):
    pin = Requirement((ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()[-1])
    mac = {"python_version": "3.12", "platform_version": f"Darwin Kernel Version {darwin}.6.0: Mon Apr 22 2024"}
    assert pin.marker.evaluate(mac) == is_pinned


OLD_PYTHON = "#!/bin/sh\necho too old >&2; exit 1"
NEW_PYTHON = """#!/bin/sh
case $2 in
    venv) mkdir -p .venv/bin; cp "$0" .venv/bin/python ;;
    pip) exit "$PIP_STATUS" ;;
esac"""


@posix_only("make or sh")
def test_make_finds_a_python_that_works_and_never_leaves_a_bad_venv(tmp_path):
    def put(name, script):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(script, encoding="utf-8")
        (tmp_path / name).chmod(0o755)

    def install(pip_status=0, **more):
        environment = {"PATH": str(tmp_path / "bin"), "PIP_STATUS": str(pip_status)} | more
        done = subprocess.run([ROOT / "scripts/install.sh"], cwd=tmp_path, env=environment, capture_output=True)
        return done.returncode, (done.stdout + done.stderr).decode(), (tmp_path / ".venv").exists()

    put("bin/python3", OLD_PYTHON)
    for tool in ("rm", "mkdir", "cp"):
        os.symlink(shutil.which(tool), tmp_path / "bin" / tool)
    assert install() == (1, "too old\n", False)
    assert "there is no python3.12, so install" in install(PYTHON="python3.12")[1]

    put("bin/python3.12", NEW_PYTHON)
    assert install(pip_status=1) == (1, "", False)
    put(".venv/bin/python", OLD_PYTHON)
    assert install() == (0, "", True) and (tmp_path / ".venv/bin/python").read_text(encoding="utf-8") == NEW_PYTHON
    assert install(pip_status=1) == (1, "", True)  # One that worked is kept, with all that the user put in it.
