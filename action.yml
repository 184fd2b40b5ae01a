name: portproof
description: Fail the job unless each PyTorch port computes and learns what its TensorFlow original does.
branding:
  icon: check-circle
  color: blue

inputs:
  folders:
    description: The ports' folders, one a line.
    required: true
  arguments:
    description: More arguments for `portproof compare`, split at spaces, such as `--strict`.
    default: ""
  reports:
    description: The folder that gets report.json, report.html, report.md and report.xml.
    default: portproof-reports
  locked:
    description: Set to false to run the reference even where every folder has a portproof.lock.
    default: "true"
  install:
    description: Set to false if an earlier step installed portproof.
    default: "true"

outputs:
  verdict:
    description: pass, fail or error.
    value: ${{ steps.compare.outputs.verdict }}

runs:
  using: composite
  steps:
    - name: Install portproof
      if: inputs.install == 'true'
      shell: bash
      run: python -m pip install "$GITHUB_ACTION_PATH"

    # portproof itself tells a stale trace from a fresh one, so the newest cache is always safe to restore.
    - name: Restore the traces
      id: traces
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/portproof-cache
        key: portproof-${{ runner.os }}-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: portproof-${{ runner.os }}-${{ github.job }}-

    - name: Compare
      id: compare
      shell: bash
      env:
        FOLDERS: ${{ inputs.folders }}
        ARGUMENTS: ${{ inputs.arguments }}
        LOCKED: ${{ inputs.locked }}
        REPORTS: ${{ inputs.reports }}
        PORTPROOF_CACHE: ${{ runner.temp }}/portproof-cache
      run: |
        folders=()
        while read -r folder; do
          if [ -n "$folder" ]; then folders+=("$folder"); fi
        done <<< "$FOLDERS"
        read -r -a arguments <<< "${ARGUMENTS//$'\n'/ }"
        # With a lock in every folder, the gate needs no TensorFlow.
        locked=$LOCKED
        for folder in "${folders[@]}"; do
          if [ ! -f "$folder/portproof.lock" ]; then locked=false; fi
        done
        if [ "$locked" = true ] && [[ $ARGUMENTS != *--trace* ]]; then arguments+=(--locked); fi
        mkdir -p "$REPORTS" "$PORTPROOF_CACHE/traces"
        before=$(ls "$PORTPROOF_CACHE/traces")
        status=0
        python -m portproof compare "${folders[@]}" "${arguments[@]}" \
          --json "$REPORTS/report.json" --html "$REPORTS/report.html" \
          --markdown "$REPORTS/report.md" --junit "$REPORTS/report.xml" || status=$?
        case $status in 0) verdict=pass ;; 1) verdict=fail ;; *) verdict=error ;; esac
        echo "verdict=$verdict" >> "$GITHUB_OUTPUT"
        if [ "$before" != "$(ls "$PORTPROOF_CACHE/traces")" ]; then echo "recorded=true" >> "$GITHUB_OUTPUT"; fi
        exit $status

    # Saved after a failure too: the next push, with the port mended, needs the same trace.
    - name: Keep the traces
      if: ${{ !cancelled() && steps.compare.outputs.recorded == 'true' }}
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/portproof-cache
        key: ${{ steps.traces.outputs.cache-primary-key }}
