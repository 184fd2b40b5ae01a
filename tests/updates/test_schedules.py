"""Learning rates, far beyond the first steps."""

from __future__ import annotations

import re
from pathlib import Path

import pytest
from updates.updates_kit import Pair, keras_reference, port

SGD = "optim.SGD(params, lr=0.1)"
PIECEWISE = "schedules.PiecewiseConstantDecay([30000, 100000], [0.1, 0.01, 0.001])"


def pair_for(folder: Path, schedule: str, scheduler: str = "None") -> Pair:
    return Pair(folder, keras_reference(f"keras.optimizers.SGD({schedule})"), port(SGD, scheduler))


@pytest.mark.parametrize(
    ("schedule", "kind"),
    [
        ("schedules.ExponentialDecay(0.1, 1000, 0.9)", "0.9 ** (step / 1000)"),
        ("schedules.ExponentialDecay(0.1, 700, 0.5, staircase=True)", "0.5 ** (step // 700)"),
        pytest.param(PIECEWISE, "[30001, 100001]", marks=pytest.mark.slow),
        ("schedules.CosineDecay(0.0, 5000, alpha=0.1, warmup_target=0.1, warmup_steps=300)", "math.cos"),
        pytest.param("schedules.PolynomialDecay(0.1, 2000, 0.001, power=2.0)", "** 2", marks=pytest.mark.slow),
        pytest.param("schedules.InverseTimeDecay(0.1, 100, 0.5)", "1 / (1 +", marks=pytest.mark.slow),
    ],
)
def test_a_missing_schedule_is_named_and_the_fix_agrees(tmp_path: Path, schedule: str, kind: str) -> None:
    pair = pair_for(tmp_path, schedule)
    fix = pair.compare().only_error("schedule", located=False).fix
    assert kind in fix
    fixed = pair.compare(("= None", "= " + re.findall(r"lr_scheduler\.(.*)`", fix)[0]))
    fixed.passes()
    assert not fixed.warnings


@pytest.mark.slow
def test_a_drop_at_step_100000(tmp_path: Path) -> None:
    pair = pair_for(tmp_path, PIECEWISE, "MultiStepLR(optimizer, [30001, 100001])")
    assert "at step 100,001" in pair.compare((", 100001", "")).only_error("schedule").message
    assert "never stepped" in pair.compare(("if scheduler: scheduler.step()", "")).only_error("schedule", False).message
    pair.compare(("lr=0.1", "lr=0.2")).only_error("optimizer")
    early = pair.compare(("30001, 100001", "30000, 100000"))
    early.passes()
    assert "one step after" in early.warnings[0]


@pytest.mark.slow
def test_how_the_scheduler_is_stepped(tmp_path: Path) -> None:
    pair = pair_for(tmp_path, "schedules.ExponentialDecay(0.1, 1, 0.9)", "ExponentialLR(optimizer, 0.9)")
    tick = "if scheduler: scheduler.step()"
    assert "2 times" in pair.compare((tick, f"{tick}\n    {tick} ")).only_error("schedule").message
    first = (tick, ""), ("    optimizer.zero_grad()", "    scheduler.step()\n    optimizer.zero_grad()")
    assert "before the optimizer" in pair.compare(*first).only_error("schedule").message
    pair.compare(*first, ("ExponentialLR(optimizer, 0.9)", "LambdaLR(optimizer, lambda n: 0.9 ** (n - 1))")).passes()


@pytest.mark.slow
def test_a_scheduler_stepped_once_an_epoch_and_a_rate_set_by_hand(tmp_path: Path) -> None:
    pair = pair_for(
        tmp_path, "schedules.ExponentialDecay(0.1, 20, 0.5, staircase=True)", "ExponentialLR(optimizer, 0.5)"
    )
    count = "model.count = getattr(model, 'count', 0) + 1"
    each_epoch = ("if scheduler: scheduler.step()", f"{count}\n    if model.count % 20 == 0: scheduler.step()")
    pair.compare(each_epoch).passes()
    pair.compare(each_epoch, ("% 20", "% 30")).only_error("schedule")
    by_hand = (
        "if scheduler: scheduler.step()",
        f"{count}\n    optimizer.param_groups[0]['lr'] = 0.1 / 2 ** (model.count // 20)",
    )
    pair.compare(by_hand).passes()
    pair.compare(by_hand, ("// 20", "// 40")).only_error("schedule")


@pytest.mark.slow
def test_warm_up_then_cosine_from_stock_schedulers(tmp_path: Path) -> None:
    schedule = "schedules.CosineDecay(0.01, 900, warmup_target=0.1, warmup_steps=100)"
    parts = "[LinearLR(optimizer, 0.1, total_iters=100), CosineAnnealingLR(optimizer, 900)]"
    pair = pair_for(tmp_path, schedule, f"SequentialLR(optimizer, {parts}, [100])")
    result = pair.compare()
    result.passes()
    assert "rises again" in result.warnings[0]
    pair.compare(("900", "1000")).only_error("schedule")
