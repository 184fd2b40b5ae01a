#!/bin/sh
# Record the trace in fixtures/ for the format that portproof now writes.
# A released format's trace is never recorded again: it stands for the traces that users keep.
set -eu
cd "$(dirname "$0")/.."

folder="fixtures/format$(.venv/bin/python -c 'from portproof_shared.tracefile import FORMAT; print(FORMAT)')"
.venv/bin/portproof record "$folder" --no-cache -o "$folder/reference.trace"
