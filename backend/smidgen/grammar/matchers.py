"""llguidance, as the engine, its grammar checker and the worker all use it."""

import functools
import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from smidgen.messages import Vocabulary
from smidgen.structured import StructuredOutputs

MASK_SECONDS = 0.5  # the longest that one grammar may hold up a step
# Where any whitespace is allowed, a model that is lost fills its whole answer with it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@functools.lru_cache(8)  # each of a call's answers asks, and a large one takes milliseconds
def grammar_of(wanted: StructuredOutputs) -> str:
    """Nothing is compiled here. Raises ValueError for text that is not Unicode, or is nested too deeply."""
    if wanted.choice is not None:
        return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(map(_literal, wanted.choice)))
    if wanted.regex is not None:
        return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(wanted.regex, 'd')}/")  # \d is only 0 to 9
    if wanted.grammar is not None:
        return LLMatcher.grammar_from_lark(wanted.grammar)
    return LLMatcher.grammar_from_json_schema(wanted.json_schema or '{"type": "object"}', defaults=JSON_STYLE)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """Holds the GIL for about a second."""
    return LLTokenizer(vocabulary.tokenizer_json, n_vocab=vocabulary.size, eos_token=list(vocabulary.eos_ids))


def compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Some grammars take minutes here, or overflow the stack: see `checker.py`."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def complaint(matcher: LLMatcher) -> str | None:
    """Why the matcher cannot go on, if so."""
    if not matcher.is_error():
        return None
    said = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:500]
    return "no text can satisfy it" if said.startswith("NoExtension") else said
