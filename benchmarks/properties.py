"""The three properties of the gate (tests/pairs/properties.py), on port folders and on generated pairs.

python benchmarks/properties.py --pairs 20
python benchmarks/properties.py --pairs 0 ports/stylizer my_port
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from pairs import properties
from pairs.generate import generate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--pairs", type=int, default=20, help="how many generated pairs to add")
    parser.add_argument("--reference-python", help="for the folders")
    options = parser.parse_args()
    breaches = 0
    with tempfile.TemporaryDirectory() as scratch:
        runs = [(folder, options.reference_python) for folder in options.folders]
        runs += [(generate(seed).write(Path(scratch, str(seed))), None) for seed in range(options.pairs)]
        for folder, python in runs:
            compare = properties.recorded(folder, reference_python=python)
            found = [breach for broken in properties.ALL for breach in broken(compare)]
            print(f"{folder.name}: {'; '.join(found) or 'all three hold'}", flush=True)
            breaches += len(found)
    return int(breaches > 0)


if __name__ == "__main__":
    sys.exit(main())
