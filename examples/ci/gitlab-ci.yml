# Add to .gitlab-ci.yml. The repository holds recipe.toml, and the two files that docs/gate.md shows how to make:
# quality/source.reference and quality/baseline.json. Set the variable LATENTQ_GIT to where latentq's source is.
quantization-quality:
  image: rust:1.95
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    MODEL: ibm-granite/granite-3.1-1b-a400m-instruct
  script:
    - cargo install --locked --git "$LATENTQ_GIT" latentq
    - latentq quantize "$MODEL" --recipe recipe.toml -o candidate
    - latentq eval quality/source.reference candidate -o report.json -o report.html
    - latentq gate report.json --baseline quality/baseline.json --junit gate.xml
  artifacts:
    when: always
    expose_as: Regression report
    paths: [report.html, report.json]
    reports:
      junit: gate.xml
