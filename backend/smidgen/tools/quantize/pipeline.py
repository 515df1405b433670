"""The steps of `smidgen quantize`, in order. All that can be refused is refused before the weights are loaded."""

import contextlib
import dataclasses
import io
import json
import logging
import math
import shutil
from pathlib import Path

import torch

from smidgen.engine.download import model_folder
from smidgen.errors import ConfigError, EngineError
from smidgen.system.imports import large_imports
from smidgen.tools.quantize.destination import Destination
from smidgen.tools.quantize.job import DEFAULT_SAMPLES, QuantizeJob, Report, Sample
from smidgen.tools.quantize.loaded import LoadedModel, free_device
from smidgen.tools.quantize.original import Original, weights_size
from smidgen.tools.quantize.progress import Show
from smidgen.tools.quantize.quality import compare
from smidgen.tools.quantize.text import Texts

log = logging.getLogger(__name__)

OWN_TEXT = "the model's own text"
OWN_EVALUATION_SAMPLES = 8
SUSPECT_KL = 0.5  # a small model at 4 bits has about 0.2, and larger ones less
CONFIG_YAML = "model: .\nquantization: compressed-tensors\n"


@torch.no_grad()
def quantize(job: QuantizeJob, destination: Destination, show: Show) -> Report:
    try:
        report = _quantize(job, destination, show)
    except torch.OutOfMemoryError:
        raise EngineError("the GPU ran out of memory: it must hold the unquantized model. Try --device cpu") from None
    with destination.writing():
        (destination.result / "config.yaml").write_text(CONFIG_YAML)
        (destination.result / "report.json").write_text(json.dumps(dataclasses.asdict(report), indent=2) + "\n")
        # safetensors makes them private, and servers run as others.
        for path in destination.result.glob("*.safetensors"):
            shutil.copymode(destination.result / "config.yaml", path)
    destination.publish()
    return report


def _quantize(job: QuantizeJob, destination: Destination, show: Show) -> Report:
    original = Original(model_folder(job.original), job.original.model)
    group_size = None if job.scheme == "fp8" else original.choose_group_size(job.group_size)
    destination.require_room(original.quantized_size(bits=8 if job.scheme == "fp8" else 4))
    device = "cuda" if job.original.device != "cpu" and torch.cuda.is_available() else "cpu"
    count = job.samples or DEFAULT_SAMPLES[device][job.scheme]
    texts = Texts(original.folder, original.sample_length, original.vocab_size)
    calibration, evaluation = _read_files(job, texts, count)
    with destination.writing():
        original.link_weights(destination.scratch)

    # Late, since it takes seconds and the mistakes above are commoner. On import, llmcompressor logs to stdout.
    with contextlib.redirect_stdout(io.StringIO()), large_imports():
        from smidgen.tools.quantize.compressor import Compressor

    compressor = Compressor(destination.scratch, job.scheme, group_size, original.draft_head)
    with LoadedModel(
        config=job.original, folder=original.folder, context=texts.length, name="the original", show=show
    ) as model:
        if not job.calibration:
            held = 0 if evaluation else OWN_EVALUATION_SAMPLES
            written = model.continue_openings(texts.openings(count + held))
            calibration = written[:count]
            evaluation = evaluation or written[count:]
        expected = model.predict(evaluation)
    with destination.writing():
        compressor.write(destination.result, calibration, device, show)
        original.copy_small_files(destination.result)
    free_device()
    with LoadedModel(
        config=job.original, folder=destination.result, context=texts.length, name="the result", show=show
    ) as model:
        quality = compare(expected, model.predict(evaluation), show)
        rounded_activations = model.rounds_activations

    if not math.isfinite(quality.kl_divergence):
        raise EngineError("the original or the result gives logits that are not numbers, so the result is discarded")
    if quality.kl_divergence > SUSPECT_KL:
        log.warning("The result is far from the original. Try a smaller --group-size, more --samples, or fp8.")
    source = job.calibration.name if job.calibration else OWN_TEXT
    return Report(
        scheme=job.scheme,
        group_size=group_size,
        calibration_text=source if calibration else None,
        calibration_tokens=sum(map(len, calibration)),
        evaluation_text=job.evaluation.name if job.evaluation else f"{source}{', held out' if calibration else ''}",
        original_bytes=original.size,
        quantized_bytes=weights_size(destination.result),
        quality=quality,
        rounded_activations=rounded_activations,
    )


def _read_files(job: QuantizeJob, texts: Texts, count: int) -> tuple[list[Sample], list[Sample]]:
    """The samples to calibrate and to evaluate on, as far as files give them."""
    evaluation = texts.evaluation(job.evaluation) if job.evaluation else []
    if not job.calibration:
        return [], evaluation
    if job.scheme == "fp8":
        log.info("fp8 needs no calibration, so %s is %s.", job.calibration, "unused" if evaluation else "evaluated on")
        return [], evaluation or texts.evaluation(job.calibration)
    calibration, held_out = texts.calibration(job.calibration, count, hold_out=not evaluation)
    if job.evaluation and _overlap(job.calibration, job.evaluation, calibration, evaluation):
        raise ConfigError(
            f"{job.evaluation} has text that is calibrated on, which would flatter the result. "
            f"Leave --evaluation out to hold back a part of {job.calibration}"
        )
    return calibration, evaluation or held_out


def _overlap(first: Path, second: Path, first_samples: list[Sample], second_samples: list[Sample]) -> bool:
    return first.samefile(second) or not set(map(tuple, first_samples)).isdisjoint(map(tuple, second_samples))
