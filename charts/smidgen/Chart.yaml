apiVersion: v2
name: smidgen
description: A KServe runtime for quantized language models, and an InferenceService for each model
type: application
version: 0.1.0
appVersion: 0.1.0
