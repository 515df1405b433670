"""The tool-written checkpoints on several processes. `make test-ranks` runs all of them at every degree."""

import pytest
import torch
from safetensors.torch import load_file

from smidgen import Engine, ModelConfig
from support.models import COMMITTED, EXHAUSTIVE, LIMITS, fp8_arithmetic_limit, relative_error, tool_written_models
from support.ranks import Processes

MODELS = tool_written_models()
SAMPLE = [name for name in sorted(MODELS) if EXHAUSTIVE or (COMMITTED / name).is_dir()]


def expected_of(name):
    expected = load_file(MODELS[name] / "expected.safetensors")
    return expected, expected["input_ids"].tolist()


def processes_on(device_type, sizes):
    @pytest.fixture(scope="class", params=sizes)
    @classmethod
    def ranks(cls, request, tmp_path_factory):
        if device_type == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        processes = Processes(tmp_path_factory.mktemp("ranks"), request.param, device_type)
        yield processes
        processes.close()

    return ranks


@pytest.mark.slow
class TestOnTheCpu:
    ranks = processes_on("cpu", (2, 3, 4) if EXHAUSTIVE else (3,))

    @pytest.mark.parametrize("name", SAMPLE)
    def test_float32(self, ranks, name):
        expected, prompt = expected_of(name)
        results = ranks.run(MODELS[name], prompt, 16)
        error = relative_error(results[0].logits, expected["logits"])
        print(f"{name} on {len(results)} ranks: relative error {error:.2g}")
        assert [cause for result in results for cause in result.ready.fallbacks] == []
        assert error < LIMITS["float32"]
        assert results[0].tokens == expected["greedy"].tolist()


@pytest.mark.gpu
class TestOnGpus:
    """NCCL where there are enough cards, so always in the group of one, which still issues its collectives."""

    ranks = processes_on("cuda", (1, 2, 3, 4) if EXHAUSTIVE else (1, 2, 3))

    @pytest.mark.parametrize("name", SAMPLE)
    def test_float16(self, ranks, name):
        expected, prompt = expected_of(name)
        results = ranks.run(MODELS[name], prompt, 16, dtype="float16")
        error, rounds_inputs = relative_error(results[0].logits, expected["logits"]), "fp8" in name
        print(f"{name} on {len(results)} ranks over {ranks.backend}: relative error {error:.2g}")
        for result in results:
            assert result.ready.fallbacks == []
            assert result.used_graphs == (ranks.backend == "nccl")
            assert {name for name, kernel in result.ready.kernels.items() if kernel == "torch"} <= {"dense_matmul"}
        assert error < (fp8_arithmetic_limit(expected) if rounds_inputs else LIMITS["float16"])
        # Tokens must agree until one is too close to call in this precision.
        closest = 10 * error * expected["logits"].std()
        clear = next((index for index, margin in enumerate(expected["greedy_margin"]) if margin < closest), 16)
        assert results[0].tokens[:clear] == expected["greedy"][:clear].tolist()


@pytest.mark.slow
def test_smollm2_at_int4_on_two_ranks(smollm2):
    """It has 9 heads and 3 KV heads, and 128 does not divide its width."""

    def answer(size):
        config = ModelConfig(model=smollm2, quantization="int4", device="cpu", tensor_parallel=size, max_context=128)
        with Engine(config) as engine:
            assert engine.info.fallbacks == []
            return engine.generate(
                "The capital of France is", temperature=0, max_tokens=24, logprobs=5, prompt_logprobs=0
            )

    alone, split = answer(1), answer(2)
    assert (split.text, split.token_ids) == (alone.text, alone.token_ids)
    logprobs = [torch.tensor([*each.prompt_logprobs, *each.logprobs]) for each in (split, alone)]
    assert relative_error(*logprobs) < LIMITS["float32"]
