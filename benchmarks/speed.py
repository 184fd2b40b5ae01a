"""portproof's time and memory, against the script that a porter writes by hand (baseline.py).

python benchmarks/speed.py                                 everything but the billion parameters
python benchmarks/speed.py --parts pairs --pairs distilbert
python benchmarks/speed.py --parts billion                 needs 24 GB
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from portproof_shared.scripts.watch import STEPS

HERE = Path(__file__).resolve().parent
PAIRS = ("torchvision_mobilenet_v2", "torchvision_resnet50", "timm_efficientnet_b0", "torchvision_vgg19", "distilbert")
PORTPROOF = (sys.executable, "-m", "portproof")
FORWARD = "architecture,weights,forward"
GB = 2**30

STACK = {
    "reference.py": """\
import keras


class Stack(keras.Model):  # Keras can't build a Sequential of 1,000 layers: it recurses once a layer
    def __init__(self):
        super().__init__()
        self.blocks = [keras.layers.Dense({width}, activation="tanh") for _ in range({layers})]

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def build():
    return Stack()
""",
    "port.py": """\
from torch import nn, optim


def build():
    kinds = [nn.Hardtanh if index % 2 and index < 2 * {faulty} else nn.Tanh for index in range({layers})]
    return nn.Sequential(*(nn.Sequential(nn.Linear({width}, {width}), kind()) for kind in kinds))
""",
    "port.toml": "[inputs.x]\nshape = [4, {width}]\n",
}
# Added to each file, for a pair that learns.
TRAINING = {
    "reference.py": """

def losses(model, x):
    return keras.ops.mean(keras.ops.square(model(x) - x))


def build():
    return Stack(), keras.optimizers.SGD(0.1)
""",
    "port.py": """

def losses(model, x):
    return nn.functional.mse_loss(model(x), x)


def build(network=build):
    model = network()
    return model, optim.SGD(model.parameters(), 0.1)
""",
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: int  # the peak of resident bytes, summed over the processes


def measure(*command: object, cache: Path | None = None, statuses: tuple[int, ...] = (0, 1)) -> Cost:
    """A run that ends with another status did not do the work, and its time would mislead."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | ({"PORTPROOF_CACHE": str(cache)} if cache else {})
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (root, *root.children(recursive=True))))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - start
        if process.returncode not in statuses:
            output.seek(0)
            raise RuntimeError(f"exit {process.returncode} from {command}:\n{output.read()[-1500:]}")
    return Cost(seconds, peak)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def against(value: float, limit: float) -> str:
    return f"{value:.2f}" + ("" if value <= limit else f" (over {limit:g})")


def start_up(scratch: Path) -> None:
    heading("command", "seconds, best of 5")
    for arguments in (("--help",), ("explain", "padding"), ("init", scratch / "new")):
        best = min(measure(*PORTPROOF, *arguments, statuses=(0,)).seconds for _ in range(5))
        row(f"`{arguments[0]}`", against(best, 0.3))


def pairs(scratch: Path, names: list[str], repeats: int, saves: int) -> None:
    heading("pair", "run", "seconds", "GB", "time ratio", "memory ratio", "trace or lock, MB")
    for original in (HERE.parent / "ports" / name for name in names):
        name = original.name
        folder = shutil.copytree(original, scratch / name)
        by_hand = [measure(sys.executable, HERE / "baseline.py", folder, statuses=(0,)) for _ in range(repeats + 1)]
        baseline = min(by_hand[1:], key=lambda cost: cost.seconds)  # the first fills the system's file cache
        row(name, "baseline", f"{baseline.seconds:.1f}", f"{baseline.memory / GB:.2f}", "", "", "")
        cache = scratch / "cache"
        for label, options, is_first, time_limit, memory_limit in (
            ("first, every check", (), True, 1.3, 1.3),
            ("first, forward checks", ("--checks", FORWARD), True, 1.3, 1.3),
            ("after an edit, forward checks", ("--checks", FORWARD), False, 0.5, 1),
        ):
            costs = []
            for _ in range(repeats):
                if is_first:
                    shutil.rmtree(cache, ignore_errors=True)
                with (folder / "port.py").open("a") as port:
                    port.write("# edited\n")
                costs.append(measure(*PORTPROOF, "compare", folder, *options, cache=cache))
            cost = min(costs, key=lambda cost: cost.seconds)
            trace = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
            row(
                name,
                label,
                f"{cost.seconds:.1f}",
                f"{cost.memory / GB:.2f}",
                against(cost.seconds / baseline.seconds, time_limit),
                against(cost.memory / baseline.memory, memory_limit),
                f"{trace / 2**20:.1f}",
            )
        watched(folder, cache, baseline, saves)
        locked(folder, cache, baseline)


def locked(folder: Path, cache: Path, baseline: Cost) -> None:
    """A library's model is no exact port, and only a pass is locked. So its differences are accepted first."""
    report = folder.parent / "report.json"
    measure(*PORTPROOF, "compare", folder, "--json", report, cache=cache)
    findings = json.loads(report.read_text())["findings"]
    with (folder / "port.toml").open("a") as settings:
        for cause in dict.fromkeys(each["cause"] for each in findings if each["severity"] == "error"):
            settings.write(f'\n[[accept]]\ncause = "{cause}"\nreason = "It is the library\'s."\n')
    measure(*PORTPROOF, "lock", folder, cache=cache, statuses=(0,))
    cost = measure(*PORTPROOF, "compare", folder, "--locked", statuses=(0,))
    ratios = against(cost.seconds / baseline.seconds, 0.5), against(cost.memory / baseline.memory, 0.8)
    size = against((folder / "portproof.lock").stat().st_size / 1e6, 1)
    row(folder.name, "`--locked`, every check", f"{cost.seconds:.1f}", f"{cost.memory / GB:.2f}", *ratios, size)


def watched(folder: Path, cache: Path, baseline: Cost, saves: int) -> None:
    """From a save to the verdict; and the memory that is held between runs, after the first save and the last."""
    command = [*PORTPROOF, "compare", str(folder), "--watch", "--checks", FORWARD]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PORTPROOF_CACHE": str(cache)}
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        costs = []
        try:
            for save in range(saves + 1):
                start = time.perf_counter()
                with (folder / "port.py").open("a") as port:
                    port.write("# edited\n" * bool(save))
                if not any(line.startswith("Watching") for line in process.stdout):
                    raise RuntimeError(f"{command} ended")
                memory = sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
                costs.append(Cost(time.perf_counter() - start, memory))
        finally:
            process.terminate()
    seconds = statistics.median(cost.seconds for cost in costs[1:])
    ratio = against(seconds / baseline.seconds, 0.3 if "vgg19" in folder.name else 0.1)
    held = f"{costs[1].memory / GB:.2f} to {costs[-1].memory / GB:.2f}"
    row(folder.name, f"`--watch`, forward checks, {saves} saves", f"{seconds:.1f}", held, ratio, "", "")


def scripts(scratch: Path) -> None:
    """The demo's two scripts, mended, against their own time for as many steps as portproof watches."""
    heading("two scripts", "seconds", "GB", "time ratio")
    folder, cache = shutil.copytree(HERE.parent / "ports" / "stylizer_scripts", scratch / "scripts"), scratch / "cache"
    measure(*PORTPROOF, "fix", folder, cache=cache, statuses=(0,))
    short, own = shutil.copytree(folder, scratch / "short"), 0.0
    for script in short.glob("train_*.py"):
        script.write_text(script.read_text().replace("40000", str(STEPS)))
        with contextlib.chdir(short):
            own += measure(sys.executable, script, statuses=(0,)).seconds
    row(f"on their own, {STEPS} steps each", f"{own:.1f}", "", "")
    shutil.rmtree(cache)
    for label, limit in (("first comparison", 2), ("after an edit of the port", 1)):
        with (folder / "train_torch.py").open("a") as port:
            port.write("# edited\n")
        cost = measure(*PORTPROOF, "compare", folder, cache=cache, statuses=(0,))
        row(label, f"{cost.seconds:.1f}", f"{cost.memory / GB:.2f}", against(cost.seconds / own, limit))


def stack(scratch: Path, layers: int, width: int, faulty: int = 0, learns: bool = False) -> Path:
    """A pair of identical dense blocks."""
    folder = scratch / f"stack_{layers}_{width}_{faulty}_{learns}"
    folder.mkdir(exist_ok=True)
    for name, text in STACK.items():
        (folder / name).write_text(
            text.format(layers=layers, width=width, faulty=faulty) + TRAINING.get(name, "") * learns
        )
    return folder


def scaling(scratch: Path, layers: int) -> None:
    """In this process, through live models, so that no import is counted."""
    import runpy
    import types

    import portproof

    def seconds(layers: int, width: int, faulty: int = 0, learns: bool = False) -> float:
        folder, sides = stack(scratch, layers, width, faulty, learns), []
        for name in ("reference", "port"):
            sides.append(types.ModuleType(name))
            vars(sides[-1]).update(runpy.run_path(str(folder / f"{name}.py")))
        start = time.perf_counter()
        report = portproof.compare(*sides, {"x": (4, width)})
        if report.verdict != ("fail" if faulty else "pass"):
            raise RuntimeError(f"the wrong verdict on {folder.name}:\n{report}")
        return time.perf_counter() - start

    seconds(4, 32, faulty=1, learns=True)
    heading("from", "to", "seconds", "seconds", "ratio")
    plain, learning = seconds(layers, 32), seconds(layers // 4, 32, learns=True)
    for small, large, before, arguments, limit in (
        (f"{layers} layers", f"{10 * layers} layers", plain, (10 * layers, 32), 12),
        ("10M parameters", "100M parameters", seconds(10, 1000), (10, 3162), 12),
        (f"{layers // 4} layers that learn", f"{layers // 4 * 10}", learning, (layers // 4 * 10, 32, 0, True), 12),
        ("no faulty layer", f"{layers // 2} faulty layers", plain, (layers, 32, layers // 2), 2),
    ):
        after = seconds(*arguments)
        row(small, large, f"{before:.1f}", f"{after:.1f}", against(after / before, limit))


def billion(scratch: Path) -> None:
    heading("model", "seconds", "GB")
    cost = measure(*PORTPROOF, "compare", stack(scratch, 60, 4096), cache=scratch / "cache", statuses=(0,))
    row("60 dense layers of 4,096: 1.0 billion parameters", f"{cost.seconds:.0f}", against(cost.memory / GB, 24))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = ["start-up", "pairs", "scripts", "scaling", "billion"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:-1])
    parser.add_argument("--pairs", nargs="+", default=PAIRS, metavar="NAME", help="in ports/, or absolute paths")
    parser.add_argument("--repeats", type=int, default=1, help="of each pair's runs; the fastest counts")
    parser.add_argument("--saves", type=int, default=3, help="of the port under --watch; the median counts")
    parser.add_argument("--layers", type=int, default=100, help="of the smaller model in the scaling rows")
    options = parser.parse_args()
    memory = psutil.virtual_memory().total / GB
    print(f"{platform.platform()}, {os.cpu_count()} cores, {memory:.0f} GB, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "start-up" in options.parts:
            start_up(scratch)
        if "pairs" in options.parts:
            pairs(scratch, options.pairs, options.repeats, options.saves)
        if "scripts" in options.parts:
            scripts(scratch)
        if "billion" in options.parts:
            billion(scratch)
        if "scaling" in options.parts:
            scaling(scratch, options.layers)


if __name__ == "__main__":
    main()
