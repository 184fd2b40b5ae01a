"""portproof's verdicts on respelt models. Even seeds are correct ports; odd seeds have one planted fault.

python benchmarks/fuzzed_spellings.py --pairs 2000
python benchmarks/fuzzed_spellings.py --seeds 17,42 --keep FOLDER
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from spellings.fuzzer import Pair, compare, generate


def answer(pair: Pair, folder: Path) -> tuple[str, list[str]]:
    """The verdict, and the causes of its errors."""
    try:
        report = compare(pair, folder)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return "crash", [f"{error!r} at {Path(frame.filename).name}:{frame.lineno}"]
    (folder / "report.txt").write_text(str(report))
    return report.verdict, [finding.cause for finding in report.findings if finding.severity == "error"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=2000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seeds", type=lambda text: [int(seed) for seed in text.split(",")], help="only these")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each pair and its report in FOLDER/SEED")
    options = parser.parse_args()
    correct: Counter[str] = Counter()
    faulty: Counter[str] = Counter()
    alone, start = 0, time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        for pair in map(generate, options.seeds or range(options.first, options.first + options.pairs)):
            verdict, causes = answer(pair, (options.keep or Path(scratch)) / str(pair.seed))
            (faulty if pair.fault else correct)[verdict] += 1
            alone += bool(pair.fault) and verdict == "fail" and len(causes) == 1
            if verdict != ("fail" if pair.fault else "pass"):
                rewrites = " | ".join(" ".join(names) for names in pair.rewrites)
                print(f"seed {pair.seed}, {pair.fault or 'correct'}: {verdict} {causes}. {rewrites}", flush=True)

    print(f"\n{correct.total() + faulty.total()} pairs in {time.process_time() - start:.0f} CPU-seconds")
    for label, counts in (("correct ports ", correct), ("planted faults", faulty)):
        print(f"{label} {counts.total()}:", ", ".join(f"{counts[v]} {v}" for v in ("pass", "fail", "error", "crash")))
    print(f"faults told as one error: {alone}")
    is_wrong = correct["fail"] or faulty["pass"] or correct["crash"] or faulty["crash"]
    return int(bool(is_wrong) or correct["error"] > 0.01 * correct.total())


if __name__ == "__main__":
    sys.exit(main())
