model: RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8
tensor_parallel: 2
