model: TheBloke/starcoder-GPTQ
quantization: gptq
