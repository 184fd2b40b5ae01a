"""Loading and calling the user's code."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

import pytest

from portproof.errors import UserError
from portproof.project.project import Project
from portproof.project.source import Source
from portproof_shared.surroundings import Surroundings

BUILD = "def build(): return 1\n"
NEEDS_ONNX = pytest.mark.skipif(not find_spec("onnx2torch"), reason="the onnx extra is not installed")


def port_of(folder):
    return Project.from_folder(folder).port.load()


def test_parameters_are_filled_by_name(make_folder):
    code = BUILD + "def losses(y, model, scale=3, *, x): return y, model, scale, x\ndef forward(model, z): ..."
    functions = port_of(make_folder({"port.py": code, "port.toml": "[inputs.x]\nshape = [1]"}))
    assert functions.call("losses", {"model": "m", "training": True}, {"x": 1, "y": 2}) == (2, "m", 3, 1)
    with pytest.raises(UserError, match=r"port.py:3: forward\(\) asks for `z`, .* from: model, x"):
        functions.call("forward", {"model": "m"}, {"x": 1})


def test_with_no_inputs_the_rest_fill_by_position(make_folder):
    code = BUILD + "def forward(model, image, training, mask): return image, mask\ndef preprocess(name): return name"
    functions = port_of(make_folder({"port.py": code}))
    assert functions.call("forward", {"model": 0, "training": True}, {"a": 1, "b": 2}) == (1, 2)
    assert functions.call("preprocess", {"path": "p"}) == "p"


def test_research_code_runs_in_its_folder_and_leaves_ours_alone(make_folder, capsys):
    code = """
        import argparse, os, sys
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", default=7)
        args = parser.parse_args()
        sys.path.append("nowhere")
        print("loading")
        sys.stdout.buffer.write(b"raw")

        def build():
            return args.width, open("data.txt").read(), sys.path[0] == os.getcwd()
    """
    before = os.getcwd(), sys.path[:], sys.argv[:]
    folder = make_folder({"port.py": code, "data.txt": "here"}, name="été 2024")
    assert port_of(folder).call("build") == (7, "here", True)
    assert (os.getcwd(), sys.path, sys.argv) == before
    assert capsys.readouterr().out == ""
    assert not list(folder.rglob("__pycache__"))


def test_the_two_sides_may_each_have_a_module_of_one_name(make_folder):
    side = """
        import sys
        sys.path.insert(0, {!r})
        import net
        def build():
            from net import layers
            return layers.WHO
    """
    files = {"reference.py": side.format("old"), "port.py": side.format("new")}
    project = Project.from_folder(make_folder(files | {"old/net/layers.py": "WHO = 0", "new/net/layers.py": "WHO = 1"}))
    reference, port = project.reference.load(), project.port.load()
    assert [functions.call("build") for functions in (reference, port, reference, port)] == [0, 1, 0, 1]
    Surroundings.vacate()
    assert "net" not in sys.modules


def test_an_edit_within_the_same_second_is_seen(make_folder):
    folder = make_folder({"port.py": "from sizes import WIDTH\ndef build(): return WIDTH", "sizes.py": "WIDTH = 3"})
    assert port_of(folder).call("build") == 3
    (folder / "sizes.py").write_text("WIDTH = 4")
    assert port_of(folder).call("build") == 4


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1", r"port.py defines no build\(\)"),
        ("x = 1\ndef build(:", r"(?s)Importing port.py raised SyntaxError.*--> port.py:2"),
        ("import no_such_package", r"(?s)ModuleNotFoundError.*--> port.py:1"),
        ("import sys\nsys.exit(3)", r"(?s)called sys.exit\(3\).*--> port.py:2"),
        (
            "import helper\ndef build():\n    print('step one')\n    helper.fail()",
            r"(?s)build\(\) in port.py raised KeyError: 'k'\n  --> helper.py:1.*from port.py:4.*\| step one",
        ),
        ("raise AttributeError(\"module 'tensorflow' has no attribute 'contrib'\")", "needs TensorFlow 1"),
    ],
)
def test_a_failure_shows_the_users_line_and_what_was_printed(make_folder, code, message):
    with pytest.raises(UserError, match=message) as caught:
        port_of(make_folder({"port.py": code, "helper.py": "def fail(): {}['k']"})).call("build")
    assert "calling.py" not in str(caught.value)


@pytest.mark.parametrize(
    ("code", "framework"),
    [
        ("import torch.nn as nn", "torch"),
        ("import torch\nfrom tensorflow import keras", "tensorflow"),
        ("from helper import Net", "torch"),
        ("import sys\nsys.path.append('author')\nimport deep", "torch"),
        ("from transformers import TFBertModel", "tensorflow"),
        ("from transformers import BertModel", "torch"),
        pytest.param("import onnx2torch", "torch", marks=NEEDS_ONNX),
    ],
)
def test_the_framework_is_read_from_the_imports(make_folder, code, framework):
    folder = make_folder({"reference.py": code, "helper.py": "import timm", "author/deep.py": "import torch"})
    assert Project.from_folder(folder).reference.framework == framework


def test_a_callable_may_be_given_literal_arguments(make_folder):
    folder = make_folder({"nets/small.py": "def make(width=1, bias=True): return width, bias"})
    assert Source.parse("nets.small:make", folder).load().call("build") == (1, True)
    assert Source.parse("nets/small.py:make(4, bias=None)", folder).load().call("build") == (4, None)
    with pytest.raises(UserError, match="must be numbers, strings"):
        Source.parse("nets.small:make(open('x'))", folder)


def test_a_package_that_is_absent_fails_only_where_it_is_used(make_folder):
    author = """
        import no_such_plots.pyplot as plt
        from no_such_data.sets import Dataset, WIDTH
        from scipy.special import imread, erf
        try:
            import no_such_speedup
        except ImportError:
            no_such_speedup = None

        class Unused(Dataset): ...
    """
    port = """
        import author
        def build(): return author.erf(0), author.no_such_speedup
        def forward(): author.plt.show()
        def losses(): return 1 if author.WIDTH else 2
        def step(): author.Unused()
    """
    functions = port_of(make_folder({"port.py": port, "author.py": author}))
    assert functions.call("build") == (0, None)
    assert functions.absent == {"no_such_plots", "no_such_data", "scipy.special.imread"}
    assert "no_such_plots" not in sys.modules
    for line, name in enumerate(("forward", "losses", "step"), 3):
        with pytest.raises(
            UserError, match=rf"is needed here, but: No module named 'no_such_\w+'\n  --> port.py:{line}"
        ):
            functions.call(name)


def test_a_logger_that_a_side_set_up_works_afterwards(make_folder, capsys):
    code = "import logging\nhandler = logging.StreamHandler()\ndef build(): return handler"
    port_of(make_folder({"port.py": code})).call("build").stream.write("later")
    assert capsys.readouterr().err == "later"
