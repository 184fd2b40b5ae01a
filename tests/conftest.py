"""What every test may rely on: a cache of its own, the old interpreters, and ways to make and run a port."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from portproof_shared.surroundings import Surroundings

ROOT = Path(__file__).resolve().parent.parent

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("PORTPROOF_TEST_GPUS", "")
for variable in (
    "GITHUB_ACTIONS",
    "GITHUB_STEP_SUMMARY",
    "GITHUB_WORKSPACE",
    "CI_PROJECT_DIR",
    "FORCE_COLOR",
    "PORTPROOF_CACHE_GB",
):
    os.environ.pop(variable, None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """One for the session, so that tests of one reference record it once."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PORTPROOF_CACHE", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def _no_modules_left_behind() -> Iterator[None]:
    yield
    Surroundings.vacate()


def _old_python(version: str) -> str:
    python = ROOT / ".envs" / f"tf{version}" / "bin" / "python"
    if not python.exists():
        reason = f"TensorFlow {version} is not set up; run `make tf1`"
        if os.environ.get("PORTPROOF_REQUIRE_TF1"):
            pytest.fail(reason)
        pytest.skip(reason)
    return str(python)


@pytest.fixture(scope="session")
def tf115_python() -> str:
    return _old_python("1.15")


@pytest.fixture(scope="session")
def tf112_python() -> str:
    return _old_python("1.12")


@pytest.fixture(scope="session", params=["1.15", "1.12"])
def tf1_python(request: pytest.FixtureRequest) -> str:
    """Runs the test on each old interpreter."""
    return _old_python(request.param)


@pytest.fixture
def make_folder(tmp_path: Path) -> Callable[..., Path]:
    """make_folder({"port.py": text, ...}) writes a port's folder. The texts are dedented."""

    def make(files: dict[str, str], name: str = "my_port") -> Path:
        folder = tmp_path / name
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return folder

    return make


@pytest.fixture(scope="session")
def portproof_command() -> Callable[..., subprocess.CompletedProcess[str]]:
    """Runs the real command in a process of its own."""

    def run(*args: object, cwd: Path | None = None, **env: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "portproof", *map(str, args)]
        return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=900)

    return run
