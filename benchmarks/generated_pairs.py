"""How often portproof is right on generated pairs. Even seeds are correct ports; odd seeds have one planted fault.

python benchmarks/generated_pairs.py --pairs 500
python benchmarks/generated_pairs.py --seeds 17,42 --show
python benchmarks/generated_pairs.py --seeds 17 --write FOLDER
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from pairs.generate import Pair, generate


def judge(pair: Pair, folder: Path, show: bool) -> tuple[str, str]:
    """The mark, and what portproof said."""
    import keras
    from pairs.judge import compare, mark

    keras.utils.clear_session()
    keras.utils.set_random_seed(pair.seed)
    try:
        report = compare(pair, folder)
    except Exception as error:
        if show:
            traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return "crashed", f"{error!r} at {Path(frame.filename).name}:{frame.lineno}"
    if show:
        print(report)
    said = [f"{found.cause}: {found.message}" for found in report.findings if found.severity == "error"]
    said += [f"{check}: {why}" for check, why in report.reasons.items() if report.checks[check] == "incomplete"][:1]
    return mark(pair, report), " | ".join(" ".join(text.split())[:160] for text in said)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=500, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seeds", type=lambda text: [int(seed) for seed in text.split(",")], help="only these")
    parser.add_argument("--fix", action="store_true", help="also run `portproof fix` on each planted fault")
    parser.add_argument("--show", action="store_true", help="print each whole report")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="write each pair to FOLDER/SEED, and run nothing")
    options = parser.parse_args()
    pairs = [generate(seed) for seed in options.seeds or range(options.first, options.first + options.pairs)]
    if options.write:
        for pair in pairs:
            print(pair.write(options.write / str(pair.seed)), pair.fault or "is correct")
        return 0

    correct: Counter[str] = Counter()
    faulty: Counter[str] = Counter()
    from pairs.judge import is_repaired

    failed, unrepaired, start = [], [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for pair in pairs:
            print(f"{time.monotonic() - start:.0f} s: seed {pair.seed}", end="\r", file=sys.stderr, flush=True)
            result, said = judge(pair, Path(scratch) / str(pair.seed), options.show)
            (faulty if pair.fault else correct)[result] += 1
            if options.fix and pair.fault and not is_repaired(pair, Path(scratch) / str(pair.seed)):
                unrepaired.append(pair.seed)
                print(f"seed {pair.seed}, {pair.fault.name}: not repaired", flush=True)
            if result not in ("clean", "named"):
                failed.append(pair.seed)
                planted = f"{pair.fault.name} ({'/'.join(pair.fault.causes)})" if pair.fault else "correct"
                print(f"seed {pair.seed}, {planted}: {result}. {said}", flush=True)

    named = faulty["named"] + faulty["not alone"]
    print(f"\n{len(pairs)} pairs in {time.monotonic() - start:.0f} s")
    print(f"correct ports   {correct.total()}: {correct['clean']} passed, {correct['false alarm']} false alarms")
    print(
        f"planted faults  {faulty.total()}: {faulty['missed']} missed, "
        f"{named} named ({named / max(1, faulty.total()):.1%}), {faulty['named']} named and alone"
    )
    print(f"no verdict      {sum(marks[how] for marks in (correct, faulty) for how in ('incomplete', 'crashed'))}")
    if options.fix:
        print(f"repaired        {faulty.total() - len(unrepaired)} of {faulty.total()}")
    if failed:
        print(f"to look again   --seeds {','.join(map(str, failed))} --show")
    return int(correct["clean"] < correct.total() or faulty["missed"] > 0 or named < 0.95 * faulty.total())


if __name__ == "__main__":
    sys.exit(main())
