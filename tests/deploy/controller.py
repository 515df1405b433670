"""The pods that KServe 0.20 makes of an InferenceService in Standard mode, as its source has it."""

import json
import math
import posixpath

from deploy.tools import find

_OF_A_RUNTIMES_POD = {"affinity", "imagePullSecrets", "nodeSelector", "tolerations", "volumes"}
_NOT_OF_A_POD = {
    *("annotations", "autoScaling", "containers", "deploymentStrategy", "labels", "maxReplicas", "minReplicas"),
    *("model", "pipelineParallelSize", "storageUris", "tensorParallelSize", "timeout", "workerSpec"),
}
_NOT_OF_A_CONTAINER = {"modelFormat", "protocolVersion", "runtime", "storageUri"}
GPU = "nvidia.com/gpu"


def pods_of(clients, objects, name):
    """The predictor's pod, and then those of any workers. A pod's `downloads` are its URIs by path."""
    service = find(objects, "InferenceService", name)
    predictor = service["spec"]["predictor"]
    runtime = _runtime(objects, predictor)
    pods = [_merged(clients, service, runtime, predictor, predictor["model"])]
    if workers := predictor.get("workerSpec"):
        worker = _merged(clients, service, runtime["workerSpec"], workers, workers["containers"][0])
        each = int(container_of(worker)["resources"]["requests"][GPU])
        nodes = math.ceil(workers["tensorParallelSize"] / each)
        pods += [worker] * (nodes - 1)
        injected = {
            "RAY_NODE_COUNT": nodes,
            "REQUEST_GPU_COUNT": each,
            "TENSOR_PARALLEL_SIZE": workers["tensorParallelSize"],
            "PIPELINE_PARALLEL_SIZE": workers["pipelineParallelSize"],
        }
        for pod, variables in ((pods[0], injected), (worker, injected | {"HEAD_SVC": f"{name}-head-1"})):
            container_of(pod)["env"] += [{"name": key, "value": str(value)} for key, value in variables.items()]
    return pods


def container_of(pod):
    [container] = pod["spec"]["containers"]
    return container


def _runtime(objects, predictor):
    model = predictor["model"]

    def serves(runtime):
        spec, protocol = runtime["spec"], model.get("protocolVersion", "v1")
        [offered] = [each for each in spec["supportedModelFormats"] if each["name"] == model["modelFormat"]["name"]]
        if protocol not in spec.get("protocolVersions", [protocol]):
            return False
        if "runtime" in model:
            return runtime["metadata"]["name"] == model["runtime"]
        return offered["autoSelect"] and ("workerSpec" in spec) == ("workerSpec" in predictor)

    [runtime] = [each for each in objects if each["kind"].endswith("ServingRuntime") and serves(each)]
    return runtime["spec"]


def _merged(clients, service, runtime, given_pod, given_container):
    """kubectl does the strategic merge, with the library that the controller uses."""
    name, predictor = service["metadata"]["name"], service["spec"]["predictor"]
    [container] = runtime["containers"]
    overlay = {key: value for key, value in given_container.items() if key not in _NOT_OF_A_CONTAINER}
    overlay |= {"name": container["name"], "args": container.get("args", []) + overlay.get("args", [])}
    patch = {key: value for key, value in given_pod.items() if key not in _NOT_OF_A_POD} | {"containers": [overlay]}
    metadata = {
        key: runtime.get(key, {}) | service["metadata"].get(key, {}) | predictor.get(key, {})
        for key in ("labels", "annotations")
    }
    metadata["labels"] |= {"serving.kserve.io/inferenceservice": name, "component": "predictor"}
    spec = {key: runtime[key] for key in _OF_A_RUNTIMES_POD & runtime.keys()} | {"containers": [container]}
    base = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | {"name": f"{name}-predictor"}, "spec": spec}
    flags = "--local", "--type=strategic", "--output=json", "--patch", json.dumps({"spec": patch})
    pod = json.loads(clients.kubectl("patch", "-f", "-", *flags, given=base).replace("{{.Name}}", name))
    pod["spec"].setdefault("terminationGracePeriodSeconds", 30)
    container_of(pod).setdefault("env", []).append({"name": "INFERENCE_SERVICE_NAME", "value": name})
    _add_storage(pod, predictor)
    return pod


def _add_storage(pod, predictor):
    uri, listed = predictor["model"].get("storageUri"), predictor.get("storageUris", [])
    assert not (uri and listed), "KServe refuses both"
    assert not any(each["uri"].startswith("pvc://") for each in listed), "KServe would ignore its path"
    downloads = {each["mountPath"]: each["uri"] for each in listed} | ({"/mnt/models": uri} if uri else {})
    volume, mount = {"emptyDir": {}}, {"mountPath": "/mnt/models"}
    if uri and uri.startswith("pvc://"):
        claim, _, mount["subPath"] = downloads.pop("/mnt/models").removeprefix("pvc://").partition("/")
        volume = {"persistentVolumeClaim": {"claimName": claim}}
    elif listed:
        mount["mountPath"] = posixpath.commonpath(downloads)
    if uri or listed:
        pod["spec"]["volumes"].append(volume | {"name": "kserve-storage"})
        container_of(pod)["volumeMounts"].append(mount | {"name": "kserve-storage", "readOnly": True})
    pod["downloads"] = downloads
    claims = [claim["claimName"] for each in pod["spec"]["volumes"] if (claim := each.get("persistentVolumeClaim"))]
    assert len(claims) == len(set(claims)), "with two volumes of one claim, the kubelet may never start the pod"
