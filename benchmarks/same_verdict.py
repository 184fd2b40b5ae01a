"""Whether the correct examples pass on every seed, with one thread and with two, and with oneDNN on and off.

python benchmarks/same_verdict.py                    20 seeds, which take the four settings in turn
python benchmarks/same_verdict.py --every-setting    each seed with all four
python benchmarks/same_verdict.py --ports stylizer --seeds 4
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

PORTS = Path(__file__).resolve().parent.parent / "ports"
CORRECT = ("stylizer", "spiking_exact", "spikingjelly", "mobilenet_v2", "distilbert")
SETTINGS = list(itertools.product((1, 2), (True, False)))
# PyTorch has no environment variable for oneDNN.
WITHOUT_ONEDNN = "import torch; torch.backends.mkldnn.enabled = False; from portproof.app.cli import main; main()"


def compare(port: Path, seed: int, threads: int, onednn: bool) -> subprocess.CompletedProcess[str]:
    variables = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), str(threads))
    variables["TF_ENABLE_ONEDNN_OPTS"] = str(int(onednn))
    program = ("-m", "portproof") if onednn else ("-c", WITHOUT_ONEDNN)
    command = [sys.executable, *program, "compare", str(port), "--seed", str(seed), "--no-cache"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ports", nargs="+", default=CORRECT, metavar="NAME", help="in ports/, or absolute paths")
    parser.add_argument("--seeds", type=int, default=20, help="how many, from 0")
    parser.add_argument("--every-setting", action="store_true")
    options = parser.parse_args()
    runs = [
        (seed, *setting)
        for seed in range(options.seeds)
        for setting in (SETTINGS if options.every_setting else [SETTINGS[seed % len(SETTINGS)]])
    ]
    failures = 0
    for name in options.ports:
        passed = 0
        for seed, threads, onednn in runs:
            done = compare(PORTS / name, seed, threads, onednn)
            passed += done.returncode == 0
            if done.returncode:
                setting = f"seed {seed}, {threads} threads, oneDNN {'on' if onednn else 'off'}"
                print(f"{name}, {setting}: exit {done.returncode}\n{done.stdout}{done.stderr[-2000:]}", flush=True)
        print(f"{name}: {passed} of {len(runs)} runs passed", flush=True)
        failures += len(runs) - passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
