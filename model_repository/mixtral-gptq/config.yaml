model: TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ
quantization: gptq
tensor_parallel: 2
