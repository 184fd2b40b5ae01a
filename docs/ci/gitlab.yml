# Copy into .gitlab-ci.yml.
parity:
  image: python:3.11
  variables:
    PORTPROOF_CACHE: $CI_PROJECT_DIR/.portproof-cache
  cache:
    key: portproof
    paths: [.portproof-cache]
    when: always # the next push, with the port mended, needs the same trace
  before_script:
    - pip install -r requirements.txt # your TensorFlow and PyTorch, and portproof
  script:
    - portproof compare my_port --html report.html --junit report.xml
  artifacts:
    when: always
    expose_as: portproof report
    paths: [report.html]
    reports:
      junit: report.xml
