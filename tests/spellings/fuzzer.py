"""A pair of spellings of one model from a seed, and portproof's answer to it. Odd seeds have a fault."""

import tomllib
from dataclasses import dataclass
from random import Random

import torch
from pairs.judge import load

import portproof
from spellings.identities import IDENTITIES
from spellings.models import Builder, faults
from spellings.program import replaced, source, terms

CHECKS = "architecture,weights,forward,losses,gradients"


@dataclass(frozen=True)
class Pair:
    seed: int
    files: dict
    rewrites: tuple  # the names of the reference's, and of the port's
    fault: str

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (folder / name).write_text(text)
        return folder


def respelt(result, count, random):
    """Each rewrite is checked, so that a pair without a fault is known to have none."""
    names = []
    while len(names) < count:
        ops, rewrite = random.choice(IDENTITIES)
        everything = terms(result)
        places = [term for term in everything if term.op in ops]
        if places and (swaps := rewrite(random.choice(places), everything, random)):
            before, result = result, replaced(result, swaps)
            torch.testing.assert_close(
                result.value, before.value, rtol=1e-3, atol=1e-3 * float(before.value.abs().max())
            )
            names.append(rewrite.__name__)
    return result, tuple(names)


def with_a_fault(result, random):
    by_name = {}
    for name, term, wrong in faults(result, random):
        faulty = replaced(result, {term: wrong})
        if name == "stopped gradient" or (faulty.value - result.value).norm() > 1e-3 * result.value.norm():
            by_name.setdefault(name, []).append(faulty)
    name = random.choice(list(by_name))
    return random.choice(by_name[name]), name


def generate(seed):
    random = Random(seed)
    plain, spec = Builder(random).model()
    port, fault = with_a_fault(plain, random) if seed % 2 else (plain, "")
    reference, theirs = respelt(plain, random.randint(0, 3), random)
    port, ours = respelt(port, random.randint(2, 5), random)
    files = {"reference.py": source(reference), "port.py": source(port), "port.toml": f"[inputs.x]\n{spec}\n"}
    return Pair(seed, files, (theirs, ours), fault)


def compare(pair, folder):
    """As live modules, for which no edit is tried on the source."""
    pair.write(folder)
    settings = tomllib.loads(pair.files["port.toml"])
    return portproof.compare(load(folder / "reference.py"), load(folder / "port.py"), settings=settings, checks=CHECKS)
