"""All settings are in setup.cfg. This lets pip say why a system cannot work, before it looks for wheels."""

import runpy

from setuptools import setup

runpy.run_path("minidist/platform/requirements.py")
setup()
