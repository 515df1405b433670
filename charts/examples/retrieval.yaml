# A chat model, an embedder and a reranker, in one pod and on one GPU. It needs runtime.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: qwen3-8b-fp8-config
data:
  config.yaml: |
    model: Qwen/Qwen3-8B-FP8
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: qwen3-embedding-config
data:
  config.yaml: |
    model: Qwen/Qwen3-Embedding-0.6B
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: qwen3-reranker-config
data:
  config.yaml: |
    model: Qwen/Qwen3-Reranker-0.6B
    task: rerank
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: retrieval
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: none
spec:
  predictor:
    annotations:
      config-version: "1"  # raise it when a config changes, to replace the pods
    minReplicas: 1
    timeout: 600  # only where KServe uses the Gateway API
    model:
      modelFormat: {name: smidgen}
      runtime: smidgen-runtime
      protocolVersion: v2
      args: [--model-dir=/etc/smidgen/models, --device=cuda]  # a repository: calls name a model by its folder
      resources:
        requests: {cpu: 6, memory: 24Gi}
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: models, mountPath: /etc/smidgen/models}
        - {name: chat, mountPath: /etc/smidgen/models/qwen3-8b-fp8, readOnly: true}
        - {name: embedder, mountPath: /etc/smidgen/models/qwen3-embedding, readOnly: true}
        - {name: reranker, mountPath: /etc/smidgen/models/qwen3-reranker, readOnly: true}
    volumes:
      - {name: models, emptyDir: {}}
      - {name: chat, configMap: {name: qwen3-8b-fp8-config}}
      - {name: embedder, configMap: {name: qwen3-embedding-config}}
      - {name: reranker, configMap: {name: qwen3-reranker-config}}
