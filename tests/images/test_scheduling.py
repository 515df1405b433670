"""An image whose tokens attend to each other is never cut, and never starved."""

import itertools

import pytest

from smidgen.contracts.images import PromptImage
from smidgen.contracts.messages import Submit
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.step import StepResult
from smidgen.model.config_json import read_spec
from smidgen.runner.kv_cache import cache_layout
from smidgen.scheduler import CacheManager, Scheduler


@pytest.mark.parametrize("tenant", ["the same", "another"])
@pytest.mark.parametrize("length", [9, 30, 200])
def test_whole_images_beside_a_steady_flow_of_prompts(tiny, tenant, length):
    layout = cache_layout(read_spec(tiny("gemma3").folder), 512, ranks=1, has_draft_model=False)
    scheduler = Scheduler(CacheManager(layout, 4096, prefix_cache=False), max_batch_size=8, max_step_tokens=8 + 64)
    images = tuple(
        PromptImage(pixels_id=0, key=b"", start=start, rows=8, columns=8, is_bidirectional=True)
        for start in (5, 71, 140)
    )
    numbers = itertools.count(1)

    def submit(number, tokens, **others):
        scheduler.submit(Submit(number, [1] * tokens, SamplingParams(), 3, frozenset(), **others))

    for _ in range(4):
        submit(next(numbers), length, tenant="the same")
    submit(0, 210, images=images, tenant=tenant)
    for _ in range(60):
        step = scheduler.plan()
        assert len(step.tokens) <= 8 + 64
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            assert not any(image.start < start + count < image.end for image in step.images.get(row, ()))
        finished = scheduler.commit(StepResult([1] * len(step.sampled))).finished
        if 0 in finished:
            return
        for _ in finished:
            submit(next(numbers), length, tenant="the same")
    pytest.fail("the request with images never ended")
