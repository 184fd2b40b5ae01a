"""`portproof init`: the files that it writes run as they are."""

import json
import re
import tomllib

import jsonschema
import pytest

import portproof
from portproof.app.cli import run
from portproof.project.project import Project

NET = "from torch import nn\n\n\ndef build():\n    return nn.Sequential(nn.Linear(3, 4), nn.{}(), nn.Linear(4, 2))\n"
CONFIG = "from dataclasses import dataclass\n\n\n@dataclass\nclass Config:\n    width: int = 4\n"
TORCH_CLASS = """
from torch import nn
{}

class Base(nn.Linear):
    def __init__(self, {}):
        super().__init__(3, config.width)

class Net(Base):
    pass
"""
KERAS_CLASS = """
import keras
from .config import Config

class Net(keras.Model):
    def __init__(self, config: Config):
        super().__init__()
        self.dense = keras.layers.Dense(config.width, activation="relu")

    def call(self, x):
        return self.dense(x)
"""


def test_init_keeps_what_is_there(tmp_path, capsys):
    (tmp_path / "port.py").write_text("mine")
    assert run(["init", str(tmp_path), "--input", "tokens=2,9:int32:0..50"]) == 0
    assert (tmp_path / "port.py").read_text() == "mine" and "Kept" in capsys.readouterr().out
    assert '[inputs.tokens]\nshape = [2, 9]\ndtype = "int32"\nrange = [0, 50]' in (tmp_path / "port.toml").read_text()


def test_init_writes_valid_files_and_a_valid_command_for_any_names(tmp_path, capsys):
    folder = tmp_path / "mon port"
    assert run(["init", str(folder), "--input", "entrée=2,3", "--input", "lambda=2"]) == 0
    assert list(Project.from_folder(folder).settings.inputs) == ["entrée", "lambda_"]
    assert f"`portproof compare '{folder}'`" in capsys.readouterr().out


def test_init_with_both_sides_passes_at_once(make_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(make_folder({"nets/small.py": NET.format("ReLU")}, "repository"))
    assert run(["init", "ports/new", "nets.small:build", "nets/small.py:build", "--input", "x=2,3"]) == 0
    assert run(["compare", "ports/new"]) == 0


@pytest.fixture
def packaged(make_folder, monkeypatch):
    def make(imports, parameters, config=CONFIG):
        files = {"__init__.py": "from .net import Net", "config.py": config, "keras_net.py": KERAS_CLASS}
        files["net.py"] = TORCH_CLASS.format(imports, parameters)
        folder = make_folder({f"src/shop/{name}": text for name, text in files.items()} | {".git/HEAD": ""})
        monkeypatch.chdir(folder)
        return folder / "ports" / "net"

    return make


@pytest.mark.parametrize(
    ("imports", "parameters"),
    [
        ("from .config import Config", "config: Config"),
        ("from . import config as c", "config: 'c.Config', depth=2"),
        ("import shop.config", "*, config: shop.config.Config"),
        ("", "config"),
    ],
)
def test_a_constructor_gets_its_config_and_a_package_its_root(packaged, imports, parameters):
    folder = packaged(imports, parameters)
    assert run(["init", "ports/net", "shop:Net", "src/shop/net.py:Net", "--input", "x=2,3"]) == 0
    assert "return shop.net.Net(config=shop.config.Config())" in (folder / "port.py").read_text()
    assert Project.from_folder(folder).settings.port.path == ("../../src",)
    assert portproof.compare(folder, checks="forward")


@pytest.mark.parametrize("config", [CONFIG.replace(" = 4", ""), CONFIG + "class LargeConfig(Config): width = 9"])
def test_a_config_is_not_guessed(packaged, config, capsys):
    folder = packaged("", "config", config)
    assert run(["init", "ports/net", "shop:Net", "shop:Net", "--input", "x=2,3"]) == 0
    assert "Give Net its config" in capsys.readouterr().out
    assert "Give Net its config" in portproof.compare(folder).problem


@pytest.mark.slow
def test_a_packaged_keras_class_reaches_a_finding_with_no_glue(packaged):
    folder = packaged("from .config import Config", "config: Config")
    assert run(["init", "ports/net", "shop.keras_net:Net", "shop.net:Net", "--input", "x=2,3"]) == 0
    assert [f.cause for f in portproof.compare(folder).findings if f.severity == "error"] == ["activation"]


def test_two_scripts_get_only_settings(make_folder):
    folder = make_folder({"a.py": "", "b.py": ""})
    assert run(["init", str(folder), "--scripts", "a.py --name 'x y'", "missing.py"]) == 2
    assert run(["init", str(folder), "--scripts", "a.py --name 'x y'", "python -m b"]) == 0
    project = Project.from_folder(folder)
    assert (project.reference.words, project.port.words) == (("a.py", "--name", "x y"), ("-m", "b"))
    assert not (folder / "port.py").exists()


def test_the_linked_schema_takes_the_scaffold_and_refuses_mistakes(tmp_path):
    assert run(["init", str(tmp_path)]) == 0
    text = (tmp_path / "port.toml").read_text()
    schema = json.loads((tmp_path / re.match(r"#:schema (.*)", text)[1]).read_text())
    jsonschema.validate(tomllib.loads(re.sub(r"(?m)^# (?=\w+ = |\[)", "", text)), schema)
    for mistake in ("[port]\npaht = []", "require = ['loss']", "[inputs.x]\nrange = [0, 'a']", "train.steps = 0"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(tomllib.loads(mistake), schema)


@pytest.mark.slow
def test_the_scaffold_passes_and_so_does_its_commented_code(tmp_path):
    assert run(["init", str(tmp_path)]) == 0
    assert portproof.compare(tmp_path)
    for name in ("reference.py", "port.py"):
        text = (tmp_path / name).read_text().partition("# def preprocess")[0].replace("    return ", "    model = ", 1)
        (tmp_path / name).write_text(re.sub(r"(?m)^( *)# (?!To compare)", r"\1", text))
    text = (tmp_path / "port.toml").read_text()
    (tmp_path / "port.toml").write_text(re.sub(r"# (\[targets|shape)", r"\1", text))
    assert portproof.assert_parity(tmp_path).checks["updates"] == "pass"
