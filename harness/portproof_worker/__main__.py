"""The worker's entry: `python /path/to/portproof_worker/__main__.py SCRATCH`. Nothing need be installed."""

import os
import sys

if sys.version_info < (3, 6):
    sys.exit("The reference needs Python 3.6 or newer, and this is " + sys.version.split()[0] + ".")

import importlib.util

# Neither this folder nor its parent may be on the path: the first would hide the user's modules,
# and the second, in an installed copy, holds another interpreter's packages.
here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
for package in ("portproof_shared", "portproof_worker"):
    spec = importlib.util.spec_from_file_location(package, os.path.join(os.path.dirname(here), package, "__init__.py"))
    assert spec is not None
    sys.modules[package] = importlib.util.module_from_spec(spec)

importlib.import_module("portproof_worker.worker").serve(sys.argv[1])
