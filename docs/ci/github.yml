# Copy to .github/workflows/port.yml.
name: port
on: [push, pull_request]

permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -r requirements.txt # your TensorFlow and PyTorch
      - uses: OWNER/portproof@main # the repository that you install portproof from
        with:
          folders: my_port
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: portproof-reports
          path: portproof-reports
