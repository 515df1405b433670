"""DSpark's Markov head: a low-rank bias that tells each draft of a block which token was drawn before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from smidgen.model.heads.parts import whole_linear
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import ProjectionSite, TableSite

MarkovKind = Literal["vanilla", "gated", "rnn"]


@dataclass(frozen=True, kw_only=True)
class MarkovSpec:
    kind: MarkovKind
    rank: int
    hidden_size: int
    vocab_size: int
    draft_vocab_size: int

    @property
    def tensors(self) -> tuple[TableSite, ProjectionSite, ProjectionSite | None]:
        """From a token to its vector, from that to the bias, and what mixes the vector with the hidden state."""
        rank = self.rank
        mixers = {
            "gated": whole_linear("markov_head.gate_proj", rank, self.hidden_size + rank, has_bias=True),
            "rnn": whole_linear("markov_head.joint_proj", 3 * rank, self.hidden_size + 2 * rank, has_bias=True),
        }
        table = TableSite("markov_head.markov_w1", self.vocab_size, rank)
        to_bias = whole_linear("markov_head.markov_w2", self.draft_vocab_size, rank, gives_logits=True)
        return table, to_bias, mixers.get(self.kind)

    def build(self, loader: SiteLoader) -> "Markov":
        return Markov(self, loader)


class Markov:
    def __init__(self, spec: MarkovSpec, loader: SiteLoader) -> None:
        table, to_bias, mixer = spec.tensors
        self._kind = spec.kind
        self._table = loader.table(table)
        self._to_bias = loader.projection(to_bias)
        self._mix = loader.projection(mixer) if mixer else None
        self.nbytes = sum(part.nbytes for part in (self._table, self._to_bias, self._mix) if part is not None)

    def draw_in_turn(
        self,
        last_tokens: torch.Tensor,
        hidden: torch.Tensor,
        logits: torch.Tensor | None,
        draw: Callable[[torch.Tensor | None], torch.Tensor],
    ) -> None:
        """`hidden` is [requests, drafts, width], and `logits`, which only rank 0 has, [requests * drafts, tokens]."""
        requests, drafts, _ = hidden.shape
        tokens = last_tokens
        state = self._table.new_zeros(requests, self._table.shape[1])
        for index in range(drafts):
            biased = None
            if logits is not None:
                vector, state = self._mixed(F.embedding(tokens, self._table), hidden[:, index], state)
                biased = logits[index::drafts] + self._to_bias(vector)
            tokens = draw(biased)

    def _mixed(
        self, vector: torch.Tensor, hidden: torch.Tensor, state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The vector that becomes the bias, and the recurrent kind's next state."""
        if self._mix is None:
            return vector, state
        if self._kind == "gated":
            return self._mix(torch.cat((hidden, vector), 1)).sigmoid() * vector, state
        gate, candidate, output = self._mix(torch.cat((state, vector, hidden), 1)).chunk(3, 1)
        return output.tanh(), candidate.tanh().lerp(state, gate.sigmoid())
