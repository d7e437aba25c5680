# Copy to .github/workflows/. The repository holds recipe.toml, and the two files that docs/gate.md shows how to make:
# quality/source.reference and quality/baseline.json. Set the variable LATENTQ_GIT to where latentq's source is.
name: Quantization quality
on: pull_request

permissions:
  contents: read

env:
  MODEL: ibm-granite/granite-3.1-1b-a400m-instruct

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Install latentq
        env:
          LATENTQ_GIT: ${{ vars.LATENTQ_GIT }}
        run: cargo install --locked --git "$LATENTQ_GIT" latentq
      - name: Quantize
        run: latentq quantize "$MODEL" --recipe recipe.toml -o candidate
      - name: Measure
        run: |
          latentq eval quality/source.reference candidate -o report.json -o report.md -o report.html
          cat report.md >> "$GITHUB_STEP_SUMMARY"
      - name: Gate
        run: latentq gate report.json --baseline quality/baseline.json --junit gate.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: regression-report
          path: |
            report.*
            gate.xml
