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
    - pip install -r requirements.txt # PyTorch and portproof; TensorFlow too if there is no lock
  script:
    - if [ -f my_port/portproof.lock ]; then locked=--locked; fi
    - portproof compare my_port $locked --html report.html --junit report.xml
  artifacts:
    when: always
    expose_as: portproof report
    paths: [report.html]
    reports:
      junit: report.xml
