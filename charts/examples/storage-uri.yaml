# The least that serves a model. The claim's folder is a checkpoint, a model's folder with a config.yaml, or a model
# repository. Of a repository, the entry of this name is served, or else every entry. It needs runtime.yaml.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: my-model
  annotations:
    serving.kserve.io/deploymentMode: Standard  # not needed where it is the cluster's default
spec:
  predictor:
    model:
      modelFormat: {name: smidgen}
      storageUri: pvc://models/my-model
      # For a GPU:
      # args: [--device=cuda]
      # resources: {limits: {nvidia.com/gpu: 1}}
