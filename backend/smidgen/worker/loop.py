"""The loop that overlaps scheduling with the device."""

import logging
from collections.abc import Callable
from functools import partial

from smidgen.contracts.messages import DropAdapter, Load, Outputs, Stats, Submit
from smidgen.contracts.step import Step
from smidgen.plan.in_worker import check_plan
from smidgen.ranks.group import Group
from smidgen.runner.loading import Report
from smidgen.runner.sampling.filters import AwaitMasks
from smidgen.runner.sampling.results import PendingResult
from smidgen.runner.startup import start_runner
from smidgen.scheduler import CacheManager, Scheduler, SpeculationPolicy
from smidgen.scheduler.budget import DelayLimit
from smidgen.worker.grammars import Grammars

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        load: Load,
        report: Report,
        group: Group | None = None,
        tell_followers: Callable[[Step | DropAdapter], None] = lambda order: None,
    ) -> None:
        self.runner, self.ready = start_runner(load, report, group, vet=check_plan)
        self._tell_followers = tell_followers
        speculation = None
        if self.runner.costs:
            speculation = SpeculationPolicy(self.runner.most_drafts, self.runner.costs, always=load.always_draft)
            speculation.log_costs()
        delay_limit = None
        if self.runner.prefill_costs:
            delay_limit = DelayLimit(self.runner.prefill_costs, load.config.prefill_delay_ms)
            log.info("%s.", delay_limit.describe())
        pooling = self.runner.decoder.spec.pooling
        self._cache = CacheManager(
            self.runner.layout,
            self.runner.blocks,
            state_slots=self.runner.state_slots,
            prefix_cache=pooling.uses_prefix_cache(load.config) if pooling else load.config.prefix_cache,
            host=self.runner.host_cache.size if self.runner.host_cache else None,
        )
        self.scheduler = Scheduler(
            self._cache,
            max_batch_size=self.ready.max_batch_size,
            max_step_tokens=self.runner.decoder.ops.target.max_tokens,
            short_context=self.runner.decoder.spec.short_context,
            adapter_slots=load.config.adapter_slots,
            speculation=speculation,
            delay_limit=delay_limit,
        )
        self.overlaps = self.runner.device.type != "cpu"  # on a CPU the tokens would only wait
        self._speculation = speculation
        self.grammars: Grammars | None = None
        self._pending: PendingResult | None = None

    def submit(self, request: Submit, deliver: Callable[[Outputs], None]) -> None:
        if request.images and (cause := self._why_no_images(request)):
            self.abort(request.request_id)  # for its grammar
            deliver(Outputs(refused={request.request_id: f"the request has an image, but {cause}"}))
        else:
            self.scheduler.submit(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        if self.grammars:
            self.grammars.forget(request_id)

    def drop_adapter(self, drop: DropAdapter) -> None:
        """The followers hear it from rank 0, so that it cannot overtake a Step that installs the adapter."""
        assert self.runner.adapters
        self._tell_followers(drop)
        self.runner.adapters.drop(drop.adapter_id)

    def turn(self, deliver: Callable[[Outputs], None], on_step: Callable[[Stats], None] = lambda stats: None) -> bool:
        """Queue the next step's forward pass before waiting for the last step's tokens, so the GPU never idles.

        Returns whether there was a next step.
        """
        if not self.overlaps:
            self._settle(deliver)
        if self.runner.host_cache:
            self._cache.note_copied(self.runner.host_cache.finished())
        if self.grammars and self._speculation:
            if not self.overlaps:
                self.grammars.catch_up(partial(self._refuse, deliver))
            self._speculation.forced = self.grammars.forced()
        step = self.scheduler.plan()
        if step:
            self._tell_followers(step)
            on_step(self.scheduler.stats())
            self.runner.forward(step)
        self._settle(deliver)
        if step:
            self._pending = self.runner.sample(step, self._masks(step, deliver))
        return step is not None

    def _why_no_images(self, request: Submit) -> str | None:
        if not (self.runner.images and self.runner.images.encoder):  # the engine goes by the first replica
            return self.runner.text_only.cause
        return self.runner.images.encoder.adapters.refusals.get(request.adapter.adapter_id) if request.adapter else None

    def _masks(self, step: Step, deliver: Callable[[Outputs], None]) -> AwaitMasks | None:
        """They need the last step's tokens, and are made while the device runs this step and the host queues more."""
        if not self.grammars:
            return None
        inputs = self.runner.drafted_inputs() if step.drafts and step.drafts.are_masked else step.tokens
        return self.grammars.begin_masks(self.scheduler.sampled_requests(), inputs, partial(self._refuse, deliver))

    def _refuse(self, deliver: Callable[[Outputs], None], request_id: int, cause: str) -> None:
        self.abort(request_id)
        deliver(Outputs(refused={request_id: cause}))

    def _settle(self, deliver: Callable[[Outputs], None]) -> None:
        if self._pending:
            outputs = self.scheduler.commit(self._pending.wait())
            self._pending = None
            if self.grammars:
                self.grammars.advance(outputs)
            if outputs.request_ids or outputs.pooled or outputs.failed:
                deliver(outputs)
