import shutil
from pathlib import Path

import numpy as np
import pytest

import portproof


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """One for the session, so that each reference is recorded once."""
    folder = shutil.copytree(Path(__file__).parent / "pairs", tmp_path_factory.mktemp("scripts") / "pair")
    random = np.random.RandomState(0)
    pictures, labels = random.randint(0, 256, (32, 8, 8, 3)).astype(np.uint8), np.arange(32) % 3
    np.savez(folder / "pictures.npz", x=pictures[:24], y=labels[:24], held_x=pictures[24:], held_y=labels[24:])
    np.save(folder / "tokens.npy", random.randint(1, 11, (24, 6)))
    return folder


@pytest.fixture
def compare(folder):
    """compare(reference's table, port's file, {old text: new text}) runs an edited copy of the port."""

    def run(reference, port, edits=None, settings="", **options):
        text = (folder / port).read_text()
        for old, new in (edits or {}).items():
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (folder / "train.py").write_text(text)
        table = reference if "=" in reference else f'script = "{reference}"'
        (folder / "port.toml").write_text(f'[reference]\n{table}\n[port]\nscript = "train.py"\n{settings}')
        return portproof.compare(folder, **{"unprotected": True, **options})

    return run
