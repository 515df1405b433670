model: TheBloke/Mistral-7B-v0.1-GPTQ
revision: gptq-4bit-32g-actorder_True
quantization: gptq
adapters:
  support: predibase/customer_support
  dbpedia: predibase/dbpedia
