import ast
import sys

import pytest

from portproof.ir.place import Place
from portproof.observe.record.places import place_of
from portproof.source import reading
from portproof.source.edits import (
    Define,
    EditError,
    Insert,
    InsertLayer,
    Move,
    Remove,
    RemoveLayer,
    Replace,
    SetArgument,
)
from portproof.source.rewriting import rewritten

HEAD = "from torch import nn\n"


def at(text, code):
    file = reading.parsed("port.py", text)
    nodes = (node for node in file.parents if isinstance(node, ast.expr | ast.AugAssign))
    return file.place(next(node for node in nodes if file.code(node) == code))


@pytest.mark.parametrize(
    ("before", "code", "edit", "after"),
    [
        ("é = f('é', 2)  # why", "f('é', 2)", (SetArgument, "eps", "1e-3"), "é = f('é', 2, eps=1e-3)  # why"),
        ("f(1, 2)", "f(1, 2)", (SetArgument, "eps", "3", 1), "f(1, 3)"),
        ("f(1, eps=2)", "f(1, eps=2)", (SetArgument, "eps", None), "f(1)"),
        ("f(\n    1,  # one\n)", "f(1)", (SetArgument, "a", "2"), "f(\n    1,  # one\n    a=2,\n)"),
        ("y = a * f(b + c)", "f(b + c)", (Replace, "$0"), "y = a * (b + c)"),
        ("y = a + f(b * c)", "f(b * c)", (Replace, "$0"), "y = a + b * c"),
        ("y = (a + b).sum()", "a + b", (Replace, "F.relu($it)"), "y = nn.functional.relu(a + b).sum()"),
        ("y = a - b", "a - b", (Replace, "$it.abs()"), "y = (a - b).abs()"),
        ("y += a - b", "y += a - b", (Replace, "$0 * $1"), "y = y * (a - b)"),
        ("y = A(1, b='$it')", "A(1, b='$it')", (Replace, "B($args)"), "y = B(1, b='$it')"),
        ("nn.Sequential(A(), B())", "B()", (RemoveLayer,), "nn.Sequential(A())"),
        ("a = [\n    A(),  # a\n    B(),\n]", "B()", (RemoveLayer,), "a = [\n    A(),  # a\n]"),
        ("a = A()", "A()", (RemoveLayer,), "a = nn.Identity()"),
        ("a = [A(), B()]", "A()", (InsertLayer, "nn.ReLU()", True), "a = [A(), nn.ReLU(), B()]"),
        ("a.append(A())", "A()", (InsertLayer, "B()"), "a.append(B())\na.append(A())"),
        ("a = A()", "A()", (InsertLayer, "B()"), "a = nn.Sequential(B(), A())"),
        ("if a:\n  o.step()", "o.step()", (Insert, "$receiver.zero()"), "if a:\n  o.zero()\n  o.step()"),
        ("if a:\n  f()", "f()", (Insert, "if b:\n    g()", True, 1), "if a:\n  f()\nif b:\n  g()"),
        ("if a:\n    f()", "f()", (Remove,), "if a:\n    pass"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_edit_changes_only_what_it_names(before, code, edit, after, newline):
    before, after = (f"{HEAD}{text}\n".replace("\n", newline) for text in (before, after))
    assert rewritten(before, [edit[0](at(before, code), *edit[1:])]) == after


def test_edits_of_one_text_combine():
    text = "x = f(g(1))\nfor a in b:\n    h()\n    # later\n    k()\n"
    edits = [
        SetArgument(at(text, "g(1)"), "a", "1"),
        SetArgument(at(text, "g(1)"), "b", "math.pi"),
        Replace(at(text, "f(g(1))"), "$0"),
        Move(Place("", 5), Place("", 2), after=True),
    ]
    assert rewritten(text, edits) == "import math\nx = g(1, a=1, b=math.pi)\nfor a in b:\n    h()\n# later\nk()\n"


def test_a_helper_is_added_once_and_never_over_the_users_own():
    text = f"{HEAD}\n\ndef build():\n\treturn 1\n"
    helper = Define(Place("", 5), 'def same(x):\n    """Doc."""\n    return x')
    once = rewritten(text, [helper, Define(Place("", 4), helper.code)])
    assert once == f'{HEAD}\n\ndef same(x):\n\t"""Doc."""\n\treturn x\n\n\ndef build():\n\treturn 1\n'
    assert rewritten(once, [helper]) == once
    with pytest.raises(EditError):
        rewritten(once.replace("return x", "return -x"), [helper])


def test_a_running_call_knows_its_expression():
    class Chain:
        def here(self):
            self.place = place_of(sys._getframe(1))
            return self

        def other(self):
            return self

    # fmt: off
    chain = (Chain()
             .here()
             .other())
    # fmt: on
    assert ast.unparse(reading.syntax(chain.place)) == "Chain().here()"
