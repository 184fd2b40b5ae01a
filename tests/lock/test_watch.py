"""`compare --watch`, as a user runs it."""

import signal
import subprocess
import sys

import pytest

MODEL = "from torch import nn\nfrom {} import ACTIVATION\ndef build():\n    return nn.Sequential(nn.Linear(4, 3), {})\n"


@pytest.mark.slow
def test_each_save_gives_the_verdict_of_a_fresh_run(make_folder):
    folder = make_folder(
        {
            "reference.py": MODEL.format("theirs", "getattr(nn, ACTIVATION)()"),
            "port.py": "import sys; sys.path.append('..')\n" + MODEL.format("ours", "getattr(nn, ACTIVATION)()"),
            "theirs.py": "ACTIVATION = 'ReLU'",
            "../ours.py": "ACTIVATION = 'Tanh'",
            "port.toml": "[inputs.x]\nshape = [2, 4]\n",
        }
    )
    command = ["timeout", "300", sys.executable, "-m", "portproof", "compare", folder, "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:

        def after(file=None, text=""):
            if file:
                (folder / file).write_text(text)
            lines = []
            while not (line := watcher.stdout.readline()).startswith("Watching"):
                assert line, "".join(lines)
                lines.append(line)
            return "".join(lines).lstrip()

        try:
            assert after().startswith("FAIL")
            broken = after("../ours.py", "ACTIVATION = (")
            assert "SyntaxError" in broken and "mended" not in broken
            mended = after("../ours.py", "ACTIVATION = 'ReLU'")
            assert mended.startswith("PASS") and "mended: activation at port.py:5" in mended
            changed = after("theirs.py", "ACTIVATION = 'GELU'")
            assert changed.startswith("FAIL") and "new: activation" in changed
            assert "status 7" in after("../ours.py", "import os; os._exit(7)")
            assert after("../ours.py", "ACTIVATION = 'GELU'").startswith("PASS")
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.wait(30) == 130
