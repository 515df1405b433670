"""From a ChatRequest to the Request that the engine runs, and the means to read its answer."""

import reprlib
from dataclasses import dataclass, replace

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.images import TAKES_ONLY_TEXT
from smidgen.contracts.request import Request, WithDefaultLength
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.structured import MAX_GRAMMAR_LENGTH
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import InvalidRequest
from smidgen.server.chat import conversation, images, left_out
from smidgen.server.chat.formats import format_of
from smidgen.server.chat.formats.format import ChatFormat
from smidgen.server.chat.formats.generic import Generic
from smidgen.server.chat.formats.turn import Thinking, Turn
from smidgen.server.chat.reader import Reader
from smidgen.server.chat.request import ChatRequest
from smidgen.server.chat.thinking import ThinkingWishes, thinking_wishes
from smidgen.server.chat.tools import Choice, checked_choice, checked_tools
from smidgen.server.transport.http_endpoint import Json
from smidgen.server.transport.settings import with_adapter


@dataclass(frozen=True)
class PreparedChat:
    request: Request
    format: ChatFormat
    turn: Turn

    def reader(self) -> Reader:
        """For one answer."""
        style = self.format
        parser = style.parser_type(style.markers, self.turn) if style.needs_parser(self.turn) else None
        return Reader(style.tokenizer, parser)


def prepare(
    chat: ChatRequest,
    tokenizer: Tokenizer,
    config: ModelConfig,
    adapter: str | None = None,
    no_images: str | None = TAKES_ONLY_TEXT,
) -> PreparedChat:
    """It can take long, so the server calls it through `answering`."""
    sampling = _sampling(chat, tokenizer.sampling_defaults, adapter)
    if not isinstance(chat.parallel_tool_calls, bool | None):
        raise InvalidRequest(f"parallel_tool_calls must be true or false, not {reprlib.repr(chat.parallel_tool_calls)}")
    tools = checked_tools(chat.tools)
    choice = checked_choice(chat.tool_choice, tools)
    style = _format(tokenizer, choice)
    wishes = thinking_wishes(chat, config, style.template.source)
    shown_tools = [style.shown_tool(tool.shown) for tool in tools.values()]
    messages = conversation.for_template(chat.messages, tokenizer, bool(shown_tools), no_images)
    prompt, sources, thinking = _prompt(replace(chat, messages=messages), style, shown_tools, config, wishes)
    turn = Turn(
        tools=choice.tools,
        calls=choice.calls,
        is_parallel=chat.parallel_tool_calls is not False and not choice.is_named,
        is_narrowed=len(choice.tools) < len(tools),
        content=sampling.structured_outputs,
        thinking=thinking,
        thinking_budget=_enforced_budget(wishes.budget, sampling, is_default=chat.thinking_budget is None),
    )
    style.parser_type.check(turn)
    request = Request(prompt, sampling=_for_turn(sampling, style, turn), is_chat=True, images=sources)
    return PreparedChat(request, style, turn)


def _sampling(chat: ChatRequest, defaults: Json, adapter: str | None) -> SamplingParams:
    settings: Json = defaults | {"max_tokens": None} | with_adapter(chat.settings, adapter)
    sampling = SamplingParams(**settings)
    if sampling.max_tokens is None and "max_tokens" in defaults:
        settings["max_tokens"] = max(defaults["max_tokens"], sampling.min_tokens)
        return WithDefaultLength(**settings)
    return WithDefaultLength(**settings) if chat.max_tokens_may_shrink else sampling


def _enforced_budget(budget: int | None, sampling: SamplingParams, is_default: bool) -> int | None:
    """It takes a grammar, which costs time and rules out drafts."""
    # Claude Code's is one less than max_tokens, which ends the answer just as soon.
    if budget and sampling.max_tokens and budget + 1 >= sampling.max_tokens:
        return None
    # A default must not refuse a request that can have no grammar, as a benchmark's.
    excludes_grammar = sampling.ignore_eos or sampling.min_tokens or sampling.allowed_token_ids
    return None if is_default and excludes_grammar else budget


def _format(tokenizer: Tokenizer, choice: Choice) -> ChatFormat:
    style = format_of(tokenizer, has_tools=bool(choice.tools))
    can_show_tools = style.template.shows_tools or style.how_to_call
    if not choice.tools or (can_show_tools and not isinstance(style, Generic)):
        return style
    if choice.calls == "auto":
        lack = "writes calls in none of the forms that are supported"
        if not style.template.shows_tools:
            lack = "has no place for them"
        raise InvalidRequest(
            f"tools cannot be used with tool_choice auto: this model's chat template {lack}. "
            "Make tool_choice required or name a function, or give the model another chat_template"
        )
    return Generic(tokenizer, style.template)


def _prompt(
    chat: ChatRequest, style: ChatFormat, tools: list[Json], config: ModelConfig, wishes: ThinkingWishes
) -> tuple[str, list[str], Thinking]:
    """Of a chat whose messages are checked. With its images, and with where it leaves the thinking."""
    tokenizer = style.tokenizer
    messages, sources = images.taken_out(chat.messages)
    if not tools and not style.template.shows_calls and any(message.get("tool_calls") for message in messages):
        raise InvalidRequest(
            "this model's chat template would leave out the tool_calls in messages, unless tools is given too"
        )
    if chat.template_variables.get("documents") and "documents" not in style.template.source:
        raise InvalidRequest("documents is not supported by this model's chat template")
    variables = config.chat_template_kwargs | chat.template_variables
    variables.pop("reasoning_effort", None)
    variables |= style.variables(wishes.is_on, wishes.effort)
    options = conversation.template_options(variables, chat.add_generation_prompt, chat.continue_final_message)

    def render(messages: list[Json], tools: list[Json] | None) -> str:
        return tokenizer.render_chat(style.history(messages, tools), tools, **options)

    prompt = left_out.whole_prompt(render, messages, tools or None)
    if wishes.is_on is False and options["add_generation_prompt"]:
        prompt = style.without_thinking(prompt)
    begun = conversation.text_of(messages[-1]["content"]) if options.get("continue_final_message") else ""
    if sources:  # the history may have another order
        sources = images.in_order(sources, style.history(messages, tools or None))
    return prompt, sources, style.thinking_after(prompt, begun)


def _for_turn(sampling: SamplingParams, style: ChatFormat, turn: Turn) -> SamplingParams:
    tokenizer = style.tokenizer
    changes: Json = {}
    if style.special_marker_ids and style.needs_parser(turn):
        changes["kept_token_ids"] = (*sampling.kept_token_ids, *style.special_marker_ids)
    stop_ids = {tokenizer.added_ids[name] for name in style.stop_tokens if name in tokenizer.added_ids}
    if turn.tools and stop_ids - tokenizer.eos_ids:
        changes["stop_token_ids"] = (*sampling.stop_token_ids, *sorted(stop_ids - tokenizer.eos_ids))
    if grammar := _grammar(style, turn):
        if sampling.ignore_eos or sampling.min_tokens:
            raise InvalidRequest(
                "tool_choice, strict, parallel_tool_calls and a thinking budget are enforced by a grammar, "
                "which excludes ignore_eos and min_tokens"
            )
        changes["structured_outputs"] = {"grammar": grammar}
    return sampling.replace(**changes) if changes else sampling


def _grammar(style: ChatFormat, turn: Turn) -> str | None:
    content = turn.content
    if turn.calls == "auto" and content and content.json_schema is None and not content.json_object:
        raise InvalidRequest("with tool_choice auto, structured output must be JSON: not regex, choice or grammar")
    grammar = style.grammar_type(style.tokenizer, style.markers, turn)
    if not grammar.is_needed():
        return None
    try:
        text = grammar.build()
    except UnicodeError:
        raise InvalidRequest("structured_outputs is not valid Unicode") from None
    if len(text) > MAX_GRAMMAR_LENGTH:
        subject = "tools" if turn.tools else "structured_outputs"
        raise InvalidRequest(f"{subject} makes a grammar of over {MAX_GRAMMAR_LENGTH} characters")
    return text
