model: TheBloke/Llama-2-70B-Chat-GPTQ
quantization: gptq
tensor_parallel: 4
