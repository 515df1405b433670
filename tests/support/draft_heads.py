"""The tiny heads that the `speculators` package wrote, and a way to see a head's own logits."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from smidgen.runner.speculation.paged_head import CHAIN, PagedHead, _Draw
from support.models import relative_error

WRITTEN = Path(__file__).parents[1] / "model" / "draft_heads"
MODEL = WRITTEN / "model"
NAMES = sorted(path.parent.name for path in WRITTEN.glob("*/config.json") if path.parent != MODEL)
EXPECTED = load_file(WRITTEN / "expected.safetensors")
PROMPT = EXPECTED["prompt"].tolist()
ANCHORS, DRAFTS, _ = EXPECTED["eagle3"].shape
ANSWER = EXPECTED["answer"][: ANCHORS + 1].tolist()


@contextlib.contextmanager
def noting_logits(device="cpu"):
    """A lone request's, by its last token's position and the draft's index. Start the worker inside it."""
    noted = {}
    kept = torch.zeros(CHAIN, 256, device=device)  # which any graphs must record the copy to
    draw, draft = _Draw.__call__, PagedHead.draft

    def keeping(self, logits, count=1):
        if logits is not None:
            kept[self._drawn : self._drawn + count] = logits[:count]
        return draw(self, logits, count)

    def noting(head, columns):
        draft(head, columns)
        if head._decoder.group.rank:
            return
        position = int(columns.positions[0]) + int(head._rows.accepted[int(columns.shift_rows[0])])
        if head.spec.block:
            noted.update({(position, ahead): kept[ahead].cpu().clone() for ahead in range(DRAFTS)})
        else:
            ahead = int(columns.links[0]) % CHAIN
            noted[position + 1 - ahead, ahead] = kept[0].cpu().clone()

    with mock.patch.object(_Draw, "__call__", keeping), mock.patch.object(PagedHead, "draft", noting):
        yield noted


def errors_of(core, noted, name):
    """Has `core` answer the prompt, and compares each draft's logits with those that `speculators` gave."""
    noted.clear()
    assert core.generate(PROMPT, max_tokens=len(ANSWER)).tokens == ANSWER
    offsets = load_file(WRITTEN / name / "model.safetensors").get("d2t", torch.zeros(256, dtype=torch.long))
    tokens = offsets + torch.arange(len(offsets))
    assert len(noted) > ANCHORS
    assert all(logits.isfinite().sum() == len(tokens) for logits in noted.values())
    return [
        relative_error(logits[tokens], EXPECTED[name][position - len(PROMPT), ahead])
        for (position, ahead), logits in noted.items()
    ]
