"""The port's weights, from files that the real libraries wrote."""

from __future__ import annotations

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from portproof.errors import UserError
from portproof.project.project import Project
from portproof.project.source import Source
from portproof.project.torch_files import copy_of

PORT = "from torch import nn\ndef build(): return nn.Linear(3, 2)"
WEIGHTS = nn.Linear(3, 2).state_dict()


class Toucher:
    """Unpickling one makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def build_with(make_folder):
    def build(name, write):
        folder = make_folder({"port.py": PORT, "port.toml": f'[port]\nweights = "{name}"'})
        write(folder / name)
        return Project.from_folder(folder).port.load().call("build")

    return build


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("w.pt", lambda path: torch.save(WEIGHTS, path)),
        ("w.pth", lambda path: torch.save({"epoch": 3, "state_dict": WEIGHTS}, path)),
        ("w.pth", lambda path: torch.save({f"module.{key}": value for key, value in WEIGHTS.items()}, path)),
        ("w.safetensors", lambda path: save_file(dict(WEIGHTS), path)),
    ],
)
def test_weights_load(build_with, name, write):
    assert torch.equal(build_with(name, write).weight, WEIGHTS["weight"])


def test_pickled_code_does_not_run(build_with, tmp_path):
    with pytest.raises(UserError, match="does not run pickled code"):
        build_with("w.pt", lambda path: torch.save({"weight": Toucher(tmp_path / "ran")}, path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_formats_that_an_older_pytorch_loads_unchecked_are_refused(build_with):
    def archive(path):
        with tarfile.open(path, "w") as file:
            file.add(path.with_name("port.py"), "pickle")

    for write in (archive, torch.jit.script(nn.Linear(3, 2)).save):
        with pytest.raises(UserError, match="does not run pickled code"):
            build_with("w.pt", write)


def test_other_files_are_refused(build_with):
    with pytest.raises(UserError, match=r"another model\. It lacks bias, weight"):
        build_with("w.pt", lambda path: torch.save({"other": torch.ones(1)}, path))
    with pytest.raises(UserError, match="Can't read weights"):
        build_with("w.safetensors", lambda path: path.write_bytes(b"short"))


def test_a_whole_pickled_model_needs_the_flag(tmp_path):
    torch.save(nn.Linear(3, 2), tmp_path / "model.pt")
    with pytest.raises(UserError, match="--trust-model-code"):
        Source.parse("model.pt", tmp_path).load().call("build")
    trusted = Source("model.pt", tmp_path, saved=tmp_path / "model.pt", trust_model_code=True)
    assert isinstance(trusted.load().call("build"), nn.Linear)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_live_model_with_computed_attributes_is_copied():
    model = nn.utils.weight_norm(nn.Linear(3, 2))
    batch = torch.ones(1, 3)
    copy = copy_of(model)
    assert torch.equal(copy(batch), model(batch))
    assert copy.weight_v.data_ptr() != model.weight_v.data_ptr()
