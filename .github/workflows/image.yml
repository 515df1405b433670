# Builds the image and tries it on the CPU. Nothing is pushed.
# The CPU variant is built too where the repository has the variable TORCH_CPU_INDEX.
name: image

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        device: ${{ fromJSON(vars.TORCH_CPU_INDEX && '["cpu", "gpu"]' || '["gpu"]') }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        if: matrix.device == 'gpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        env:
          TORCH_CPU_INDEX: ${{ matrix.device == 'cpu' && vars.TORCH_CPU_INDEX || '' }}
        run: docker build --tag smidgen --build-arg TORCH_CPU_INDEX .
      - name: Serve the small model, confined as the chart confines it
        run: |
          docker run --detach --name smidgen --publish 127.0.0.1:8080:8080 \
            --read-only --cap-drop ALL --volume /data --volume /tmp \
            --volume "$PWD/model_repository:/mnt/models:ro" smidgen serve --model-dir /mnt/models --model-name smollm2
          curl --fail --silent --retry 60 --retry-delay 5 --retry-all-errors 127.0.0.1:8080/v2/health/ready
          curl --fail-with-body 127.0.0.1:8080/v2/models/smollm2/generate --data '{"text_input": "Once upon a time"}'
          docker stop --timeout 40 smidgen
          test "$(docker wait smidgen)" = 0
      - name: Show the log
        if: always()
        run: docker logs smidgen
