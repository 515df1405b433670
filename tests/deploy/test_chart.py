"""What the chart and the examples make, merged as the controller would merge it."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from deploy.config_schema import SCHEMA, config_schema
from deploy.controller import GPU, container_of, pods_of
from deploy.kubelet import Container, parsed
from deploy.tools import CHART, CHECKOUT, EXAMPLES, LLM_EXAMPLES, Refused, example, find
from smidgen.commands.flags import config_overrides
from smidgen.commands.launcher import translate
from smidgen.contracts.config import ModelConfig
from smidgen.errors import ConfigError
from smidgen.server.repository import read_models
from smidgen.server.worker_spec import worker_spec_keys

REPOSITORY = CHECKOUT / "model_repository"
SECRETS = {"hub": {"token": "h"}, "api": {"key": "a"}, "ray": {"token": "r"}, "tls": {}}


def served(command):
    """The configs that this command would serve, by name."""
    flags = parsed([command[0], *translate(command[1:], {}).arguments])
    overrides = worker_spec_keys() | config_overrides(flags)
    configs, failures = read_models(str(flags.model_repository or flags.model_flag), flags.model_name, overrides)
    assert not failures
    return configs


@pytest.fixture
def sources(tmp_path):
    """Each folder has a file that says which it is."""
    for name in ("cache", "weights/tiny", "weights/adapters/near", "bucket/tiny", "bucket/far"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(name)
    downloads = {f"s3://bucket/{name}": tmp_path / "bucket" / name for name in ("tiny", "far")}
    return downloads | {name: tmp_path / name for name in ("cache", "weights")}


def test_the_schema_has_the_keys_of_the_config():
    assert json.loads(SCHEMA.read_text())["definitions"]["config"] == config_schema(), (
        "run `python tests/deploy/config_schema.py`"
    )


def test_helm_lint_passes(clients, every_option):
    for values in ({}, every_option):
        assert "0 chart(s) failed" in clients.helm("lint", "--strict", CHART, values=values)


def test_the_default_is_the_small_model_with_no_gpu(clients, tmp_path):
    objects = clients.render()
    [pod] = pods_of(clients, objects, "web-smollm2")
    expected = ModelConfig.from_file(REPOSITORY / "smollm2" / "config.yaml", device="cpu")
    assert served(Container(pod, objects, tmp_path).command) == {"web-smollm2": expected}
    assert GPU not in json.dumps(objects)
    assert [each["kind"] for each in clients.render({"demo": False})] == ["ServingRuntime"]


def test_a_models_values_reach_its_pod(clients, every_option, sources, tmp_path):
    objects = clients.render(every_option)
    [pod] = pods_of(clients, objects, "web-hub")
    container = Container(pod, objects, tmp_path / "root", sources, SECRETS)
    expected = ModelConfig(**every_option["models"]["hub"]["config"], device="cuda", max_context=4096)
    assert served(container.command) == {"web-hub": expected}
    resources = container.spec["resources"]
    assert resources["limits"][GPU] == resources["requests"][GPU] == 4
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}} in pod["spec"]["volumes"]
    assert container.path("/data").resolve() == sources["cache"] and pod["spec"]["securityContext"]["fsGroup"] == 1000
    assert {"HF_TOKEN": "h", "NCCL_DEBUG": "WARN"}.items() <= container.environment.items()
    assert Path(parsed(container.command).api_key_file).read_text() == "a"
    assert container.spec["image"] == "team/other:2" and pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert pod["spec"]["nodeSelector"] == {"pool": "models"} and pod["metadata"]["labels"]["team"] == "search"
    assert parsed(container.command).drain_seconds == 300
    service = find(objects, "InferenceService", "web-hub")
    assert service["metadata"]["labels"]["networking.kserve.io/visibility"] == "cluster-local"
    budget = find(objects, "PodDisruptionBudget", "web-hub")["spec"]
    assert budget["maxUnavailable"] == 1 and "minAvailable" not in budget
    for selecting in (budget, find(objects, "ServiceMonitor")["spec"]):
        assert selecting["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def test_each_replica_counts_in_the_pods_gpus_and_memory(clients, tmp_path, monkeypatch):
    config = {"tensor_parallel": 2, "data_parallel": 3, "host_cache_mib": 10240}
    models = {
        "gpu": {"config": config | {"model": "a/b"}},
        "cpu": {"config": config | {"model": "a/b", "device": "cpu"}},
        "nodes": {"config": config, "storageUri": "pvc://weights", "nodes": 3},
    }
    objects = clients.render({"models": models, "rayTokenSecret": {"name": "ray"}})
    pods = {key: pods_of(clients, objects, f"web-{key}") for key in models}
    requests = {key: [container_of(pod)["resources"]["requests"] for pod in pods[key]] for key in models}
    assert requests["gpu"] == [{GPU: 6, "cpu": 8, "memory": f"{8 + 8 * 6 + 30}Gi"}]
    assert requests["cpu"] == [{"cpu": 12, "memory": f"{4 * 6 + 30}Gi"}]
    assert requests["nodes"] == [{GPU: 2, "cpu": 4, "memory": f"{8 + 8 * 2 + 10}Gi"}] * 3
    head = Container(pods["nodes"][0], objects, tmp_path, {"weights": tmp_path}, SECRETS)
    for name in ("RAY_NODE_COUNT", "TENSOR_PARALLEL_SIZE"):
        monkeypatch.setenv(name, head.environment[name])
    config = served(["smidgen", *head.command[4:]])["web-nodes"]
    assert (config.tensor_parallel, config.data_parallel) == (2, 3)


@pytest.mark.parametrize(
    ("model_format", "args"),
    [
        ("vLLM", ["--model", "acme/chat", "--served-model-name", "chat", "--max-model-len", "512"]),
        ("huggingface", ["--model_name=chat", "--model_id=acme/chat", "--max_model_len=512"]),
    ],
)
def test_a_service_for_kserves_runtimes_needs_only_its_runtime_changed(clients, monkeypatch, model_format, args):
    model = {"modelFormat": {"name": model_format}, "args": args, "runtime": "smidgen-runtime"}
    service = {"kind": "InferenceService", "metadata": {"name": "theirs"}, "spec": {"predictor": {"model": model}}}
    [pod] = pods_of(clients, [find(example("smollm2"), "ServingRuntime"), service], "theirs")
    monkeypatch.setenv("INFERENCE_SERVICE_NAME", "theirs")
    container = container_of(pod)
    assert served(container["command"] + container["args"]) == {"chat": ModelConfig(model="acme/chat", max_context=512)}


def test_a_fraction_can_be_given_with_set(clients, tmp_path):
    objects = clients.render(None, "--set", "models.a.config.model=org/a,models.a.config.memory_fraction=0.5")
    [pod] = pods_of(clients, objects, "web-a")
    assert served(Container(pod, objects, tmp_path).command)["web-a"].memory_fraction == 0.5


@pytest.mark.parametrize(
    ("name", "weights", "adapters"),
    [
        ("web-claim", "weights/tiny", {"near": "weights/adapters/near", "Far_away": "bucket/far"}),
        ("plain", "bucket/tiny", {"far": "bucket/far"}),
    ],
)
def test_the_config_points_to_where_each_uri_lands(clients, every_option, sources, tmp_path, name, weights, adapters):
    objects = clients.render(every_option)
    [pod] = pods_of(clients, objects, name)
    config = served(Container(pod, objects, tmp_path / "root", sources, SECRETS).command)[name]
    assert (tmp_path / config.model / "config.json").read_text() == weights
    assert {key: (tmp_path / path / "config.json").read_text() for key, path in config.adapters.items()} == adapters
    paths = [mount["mountPath"] for mount in container_of(pod)["volumeMounts"]]
    assert not [inner for inner in paths for outer in paths if inner.startswith(f"{outer}/")]


def test_only_the_model_whose_config_changes_gets_new_pods(clients, every_option):
    before = clients.render(every_option)
    every_option["models"]["hub"]["config"]["max_queue"] = 1
    after = clients.render(every_option)
    assert pods_of(clients, before, "web-hub") != pods_of(clients, after, "web-hub")
    assert pods_of(clients, before, "web-claim") == pods_of(clients, after, "web-claim")


def test_the_grace_period_covers_the_drain(clients, every_option):
    cases = (clients.render(), "web-smollm2"), (clients.render(every_option), "web-hub")
    for objects, name in (*cases, (example("storage-uri"), "my-model")):
        [pod] = pods_of(clients, objects, name)
        container = container_of(pod)
        _, sleep = container["lifecycle"]["preStop"]["exec"]["command"]
        drain = parsed(container["command"] + container["args"]).drain_seconds
        assert pod["spec"]["terminationGracePeriodSeconds"] >= int(sleep) + drain + 5


def test_on_several_nodes_each_pod_starts_ray_and_the_head_serves(
    clients, every_option, sources, tmp_path, monkeypatch
):
    """Stand-ins print their arguments, which the real parsers then read. No Ray node is started."""
    ray_start = pytest.importorskip("ray.scripts.scripts").start
    objects = clients.render(every_option)
    head, *workers = pods_of(clients, objects, "web-nodes")
    assert [container_of(pod)["resources"]["limits"][GPU] for pod in (head, *workers)] == [4] * 3
    (tmp_path / "bin").mkdir()
    printing = 'printf "%s\\n" "${0##*/}" "$@" ""'
    for name, script in {"ray": printing, "smidgen": printing, "sleep": "kill -KILL $PPID"}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def commands(pod, root):
        container = Container(pod, objects, tmp_path / root, sources, SECRETS)
        assert (container.environment["RAY_AUTH_MODE"], container.environment["RAY_AUTH_TOKEN"]) == ("token", "r")
        assert container.path("/mnt/models").resolve() == sources["weights"]
        env = container.environment | {"PATH": str(tmp_path / "bin")}
        done = subprocess.run(container.command, executable="/bin/sh", env=env, capture_output=True, text=True)
        [ray, *others] = [command.splitlines() for command in done.stdout.strip().split("\n\n")]
        assert ray[:2] == ["ray", "start"]
        return ray_start.make_context("start", ray[2:]).params, others, container.environment

    options, others, _ = commands(workers[0], "worker")
    assert (options["address"], options["num_gpus"], options["block"]) == ("web-nodes-head-1.team.svc:6379", 4, True)
    assert not others
    options, [server], environment = commands(head, "head")
    assert (options["head"], options["port"], options["num_gpus"], options["block"]) == (True, 6379, 4, False)
    for name in ("RAY_NODE_COUNT", "TENSOR_PARALLEL_SIZE", "PIPELINE_PARALLEL_SIZE"):
        monkeypatch.setenv(name, environment[name])
    config = served(server)["web-nodes"]
    assert (config.tensor_parallel, config.ray_address) == (12, "auto")
    assert (tmp_path / config.model / "config.json").read_text() == "weights/tiny"
    assert (tmp_path / config.adapters["near"] / "config.json").read_text() == "weights/adapters/near"


HUB_ID = "meta-llama/Llama-3.1-8B-Instruct"
HUB = {"config": {"model": "org/model"}}
NODES = {"storageUri": "pvc://weights/a", "nodes": 2, "config": {"tensor_parallel": 4}}
SCALED = {"enabled": True, "prometheus": "http://prometheus"}


@pytest.mark.parametrize(
    "naming", [{"modelName": HUB_ID}, {"args": [f"--model-name={HUB_ID}"]}, {"args": ["--model_name", HUB_ID]}]
)
def test_a_model_is_called_and_scaled_by_a_name_that_kubernetes_would_refuse(clients, tmp_path, monkeypatch, naming):
    values = {"models": {"chat": HUB | naming | {"autoscaling": SCALED}}}
    objects = clients.render(values)
    [pod] = pods_of(clients, objects, "web-chat")
    container = Container(pod, objects, tmp_path)
    monkeypatch.setenv("INFERENCE_SERVICE_NAME", container.environment["INFERENCE_SERVICE_NAME"])
    assert list(served(container.command)) == [HUB_ID]
    [metric] = find(objects, "InferenceService")["spec"]["predictor"]["autoScaling"]["metrics"]
    assert f'model_name="{HUB_ID}"' in metric["external"]["metric"]["query"]
    assert f"/v2/models/{HUB_ID}/generate" in clients.notes(values)


def test_probes_give_their_port_by_number_for_kserves_agent(clients, every_option):
    runtimes = [each for each in clients.render(every_option) + example("smollm2") if each["kind"] == "ServingRuntime"]
    assert len(runtimes) == 3
    for runtime in runtimes:
        [container] = runtime["spec"]["containers"]
        ports = {container[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")}
        assert ports == {container["ports"][0]["containerPort"]}


def test_an_ingress_can_be_given_its_own_timeout(clients):
    """KServe gives an Ingress the InferenceService's annotations, and neither its predictor's nor its timeout."""
    timeout = {"nginx.ingress.kubernetes.io/proxy-read-timeout": "600"}
    service = find(clients.render({"modelDefaults": {"ingressAnnotations": timeout}}), "InferenceService")
    assert timeout.items() <= service["metadata"]["annotations"].items()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"config": {"model": "a/b", "quantisation": "gptq"}}, "quantisation"),
        ({"config": {"model": "a/b", "quantization": "gqtp"}}, "config.quantization"),
        ({"config": {"model": "a/b", "tensor_parallel": 0}}, "config.tensor_parallel"),
        ({"config": {"model": "a/b", "revision": 1.10}}, "config.revision"),
        (HUB | {"replica": 2}, "replica"),
        (HUB | {"resources": {"limits": {"memory": "16GB"}}}, "limits.memory"),
        (HUB | {"resources": {"limits": {"gpu": 1}}}, "gpu"),
        (HUB | {"resources": {"limits": {GPU: 2}}}, "config.tensor_parallel sets it"),
        (
            {"config": {"model": "a/b", "host_cache_mib": 8192}, "resources": {"limits": {"memory": "8G"}}},
            "more than the 8192 MiB",
        ),
        (HUB | {"podDisruptionBudget": {"minAvailable": 1, "maxUnavailable": 1}}, "podDisruptionBudget"),
        ({"storageUri": "/weights"}, "storageUri"),
        ({}, "either config.model or storageUri"),
        (HUB | {"storageUri": "pvc://weights"}, "either config.model or storageUri"),
        (HUB | {"name": "Llama_3.1"}, "must start with a letter"),
        (HUB | {"name": HUB_ID}, "`modelName` for any other name in calls"),
        (HUB | {"modelName": 'a"b'}, "modelName"),
        (HUB | {"modelName": "web-first", "autoscaling": SCALED}, "would count the requests of both"),
        (HUB | {"name": "a" * 42}, "at most 41"),
        (HUB | {"name": "web-first"}, "also named web-first"),
        ({"config": {"model": "a/b", "adapters": {"x": "a/x"}}, "adapterUris": {"x": "s3://x"}}, "x is in both"),
        ({"storageUri": "oci://model", "adapterUris": {"x": "s3://x"}}, "must be pvc://"),
        ({"storageUri": "pvc://weights/a", "cacheClaim": "weights"}, "cacheClaim must not be"),
        (HUB | {"adapterUris": {"x": "pvc://weights"}, "cacheClaim": "weights"}, "cacheClaim must not be"),
        ({"config": {"model": "s3://bucket/a"}}, "s3://bucket/a goes in storageUri"),
        ({"config": {"model": "a/b", "draft_model": "s3://bucket/a"}}, "config.draft_model takes a hub id"),
        ({"config": {"model": "a/b", "adapters": {"x": "pvc://x"}}}, "pvc://x goes in"),
        (HUB | {"volumes": [{"name": "cache", "hostPath": {"path": "/x"}}]}, "has a volume named cache"),
        (HUB | {"autoscaling": {"enabled": True}}, "autoscaling.prometheus"),
        (HUB | {"autoscaling": SCALED, "replicas": 5}, "maxReplicas is below"),
        (NODES | {"storageUri": "s3://bucket"}, "pvc:// or oci://"),
        (NODES | {"adapterUris": {"x": "s3://x"}}, "must be pvc://"),
        (NODES | {"config": {"tensor_parallel": 4, "device": "cpu"}}, "needs GPUs"),
        (NODES | {"nodes": 3}, r"\(4\) must be a multiple of nodes \(3\)"),
        (NODES | {"replicas": 2}, "one replica"),
        (NODES, "rayTokenSecret"),
    ],
)
def test_a_mistake_in_a_model_is_refused(clients, model, message):
    with pytest.raises(Refused, match=message) as refusal:
        clients.render({"models": {"first": HUB, "second": model}})
    assert "second" in str(refusal.value) or "propertyName" in str(refusal.value)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": {"a": HUB}}, "model"),
        ({"modelDefaults": {"config": {"max_contxt": 8}}}, "max_contxt"),
        ({"image": {"tag": 1.10}}, "image.tag"),
        ({"image": {"repository": "team/smidgen:2"}}, "goes in image.tag"),
        ({"modelDefaults": HUB}, "only an entry of `models` is served"),
        ({"runtime": {"kind": "Runtime"}}, "runtime.kind"),
        ({"monitoring": {"alerts": True}}, "needs monitoring.serviceMonitor"),
        ({"monitoring": {"serviceMonitor": True}, "tlsSecret": {"name": "tls"}}, "monitoring.tlsConfig"),
    ],
)
def test_a_mistake_elsewhere_is_refused(clients, values, message):
    with pytest.raises(Refused, match=message):
        clients.render(values)


def test_the_examples_runtime_is_the_charts(clients):
    values = {"demo": False, "hubTokenSecret": {"name": "hf-token", "optional": True}}
    [runtime] = clients.render(values, release="smidgen-runtime")
    del runtime["metadata"]["namespace"]
    assert yaml.safe_load((EXAMPLES / "runtime.yaml").read_text()) == runtime


def test_the_examples_preset_is_the_charts(clients):
    objects = clients.render({"demo": False, "runtime": {"llmPreset": True}}, release="smidgen")
    preset = find(objects, "LLMInferenceServiceConfig")
    del preset["metadata"]["namespace"]
    assert yaml.safe_load((LLM_EXAMPLES / "preset.yaml").read_text()) == preset


def test_the_retrieval_example_serves_three_entries_on_one_gpu(clients, tmp_path, monkeypatch):
    [pod] = pods_of(clients, example("retrieval"), "retrieval")
    monkeypatch.setenv("INFERENCE_SERVICE_NAME", "retrieval")
    names = ("qwen3-8b-fp8", "qwen3-embedding", "qwen3-reranker")
    expected = {name: ModelConfig.from_file(REPOSITORY / name / "config.yaml", device="cuda") for name in names}
    assert served(Container(pod, example("retrieval"), tmp_path).command) == expected
    assert int(container_of(pod)["resources"]["limits"][GPU]) == 1


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in EXAMPLES.iterdir()} - {"retrieval", "runtime", "storage-uri"})
)
def test_an_example_serves_the_repositorys_entry_on_as_many_gpus_as_it_has_ranks(clients, name, tmp_path):
    [pod] = pods_of(clients, example(name), name)
    gpus = int(container_of(pod)["resources"]["limits"].get(GPU, 0))
    expected = ModelConfig.from_file(REPOSITORY / name / "config.yaml", device="cuda" if gpus else "cpu")
    assert served(Container(pod, example(name), tmp_path).command) == {name: expected}
    assert gpus == (0 if name == "smollm2" else expected.tensor_parallel)


def bare_service(clients, tmp_path, monkeypatch, files, *args):
    """The models that storage-uri.yaml serves with these `args`, from a folder of these files."""
    for file in files:
        (path := tmp_path / "claim" / "my-model" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("model: org/model")
    [pod] = pods_of(clients, example("storage-uri"), "my-model")
    container = Container(pod, [], tmp_path / "root", {"models": tmp_path / "claim"})
    monkeypatch.setenv("INFERENCE_SERVICE_NAME", container.environment["INFERENCE_SERVICE_NAME"])
    return {name: config.model for name, config in served([*container.command, *args]).items()}


def test_a_bare_storage_uri_may_be_a_checkpoint(clients, tmp_path, monkeypatch):
    assert bare_service(clients, tmp_path, monkeypatch, ["config.json"]) == {"my-model": f"{tmp_path}/root/mnt/models"}


@pytest.mark.parametrize(
    ("files", "args", "names"),
    [
        (["config.yaml"], [], ["my-model"]),
        (["config.yaml"], ["--model-name=chat"], ["chat"]),
        (["my-model/config.yaml", "a/config.yaml"], [], ["my-model"]),
        (["my-model/config.yaml", "a/config.yaml"], ["--model-name=a"], ["my-model", "a"]),
        (["a/config.yaml", "b/config.yaml"], [], ["a", "b"]),
        (["a/config.yaml", "b/config.yaml"], ["--model-name=b"], ["b"]),
    ],
)
def test_a_bare_storage_uri_may_hold_configs(clients, tmp_path, monkeypatch, files, args, names):
    assert bare_service(clients, tmp_path, monkeypatch, files, *args) == dict.fromkeys(names, "org/model")


@pytest.mark.parametrize(
    ("file", "args", "message"),
    [("b/config.yaml", ["--model-name=z"], "unknown model 'z'"), ("my-model/cnofig.yaml", [], "has no config.yaml")],
)
def test_a_misspelling_does_not_serve_the_rest_of_a_repository(clients, tmp_path, monkeypatch, file, args, message):
    with pytest.raises(ConfigError, match=message):
        bare_service(clients, tmp_path, monkeypatch, ["a/config.yaml", file], *args)
