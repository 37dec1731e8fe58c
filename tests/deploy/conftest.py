import os
import shutil
from pathlib import Path

import pytest

FETCHED = Path(__file__).parents[2] / ".tools/prometheus/bin"


def _program(name):
    path = shutil.which(name) or shutil.which(name, path=FETCHED)
    if path is None:
        reason = f"needs {name} on the PATH or in .tools/prometheus/bin (Debian's package: prometheus)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return path


@pytest.fixture
def prometheus_program():
    return _program("prometheus")


@pytest.fixture
def promtool():
    return _program("promtool")
