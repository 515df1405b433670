smollm2:
  config:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    quantization: int8
    device: cpu
