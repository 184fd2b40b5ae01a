import pytest

from portproof.ir.place import Place
from portproof.source.variations import variations


@pytest.mark.parametrize(
    ("cause", "line", "right"),
    [
        ("schedule", "warm = (step + 1) / 500", "min((step + 1) / 500, 1)"),
        ("schedule", "left = 1 - done", "max(1 - done, 0)"),
        ("labels", "loss = criterion(logits, tokens[:, :-1])", "tokens[:, 1:]"),
        ("dataset", "loader = DataLoader(samples[:10], 8)", "samples"),
    ],
)
def test_the_likeliest_slip_for_a_cause_is_tried_first(tmp_path, cause, line, right):
    """A script pair has time for few guesses."""
    (tmp_path / "port.py").write_text(line + "\n")
    first = min(variations([Place(str(tmp_path / "port.py"), 1)], [], cause), key=lambda each: each.doubt)
    assert first.words.startswith(f"Write `{right}` for")
