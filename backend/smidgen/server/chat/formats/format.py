"""A chat format: all that is particular to one style of model. Each style is a subclass, in a file of its own."""

import dataclasses
import json
import re
from typing import ClassVar

from smidgen.engine.text.control_tokens import REASONING_TAGS
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.server.chat import conversation, images
from smidgen.server.chat.content_shapes import prints_images
from smidgen.server.chat.formats.grammar import Grammar
from smidgen.server.chat.formats.history import with_calls_checked, with_results_in_order
from smidgen.server.chat.formats.parser import Parser
from smidgen.server.chat.formats.template import Template
from smidgen.server.chat.formats.turn import Markers, Thinking, Turn
from smidgen.server.chat.thinking import nearest_effort
from smidgen.server.transport.http_endpoint import Json

_THINKING_SWITCH = re.compile(r"(?<![.\w])(enable_thinking|thinking(?= is (?:not )?defined))")
_AFTER_RESULTS = "OK."  # templates refuse an empty answer


class ChatFormat:
    """Of one model and one of its templates."""

    sample: ClassVar[str]  # a pattern for the call in `Template.sample`
    markers = Markers()  # with no thinking markers, those of REASONING_TAGS that the model has
    stop_tokens: ClassVar[tuple[str, ...]] = ()  # they end an answer to a chat with tools, beside the model's EOS
    how_to_call: ClassVar[str] = ""  # with this, tools that the template has no place for are listed as text
    parser_type: ClassVar[type[Parser]] = Parser
    grammar_type: ClassVar[type[Grammar]] = Grammar

    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self._switches = set(_THINKING_SWITCH.findall(template.source))
        for tag, end in REASONING_TAGS.items():
            if not self.markers.thinking and (end in tokenizer.added_ids or self._mentions(tag, end)):
                self.markers = dataclasses.replace(self.markers, thinking=tag, thinking_end=end)
        self.special_marker_ids = sorted(tokenizer.special_ids & set(self.markers.tokens(tokenizer.added_ids).values()))

    @classmethod
    def recognises(cls, template: Template) -> bool:
        return re.search(cls.sample, template.sample) is not None

    def history(self, messages: list[Json], tools: list[Json] | None) -> list[Json]:
        """The messages as the template wants them. Their roles and content are checked, and their calls not yet."""
        shown = []
        for index, given in enumerate(messages):
            message = with_calls_checked(given, f"messages[{index}]", self.template, self.shown_id)
            reasoning = message.pop("reasoning", None)
            shown.append(self.shown_reasoning(message, reasoning) if reasoning else message)
        shown = with_results_in_order(shown)
        has_images = any(images.parts_of(message["content"]) for message in shown if message["role"] == "tool")
        if has_images and not prints_images(self.tokenizer, self.template.has_tools, "tool"):
            shown = images.after_results(shown, self._without_images)
        if self.template.needs_answer_after_results:
            shown = self._with_answers_after_results(shown)
        return self._with_tools_as_text(shown, tools) if tools and not self.template.shows_tools else shown

    def shown_tool(self, tool: Json) -> Json:
        return tool

    def shown_id(self, call_id: str) -> str:
        return call_id

    def shown_reasoning(self, message: Json, text: str) -> Json:
        """An assistant's message with its reasoning. Which turns keep theirs is for the template to say."""
        return message | {"reasoning": text, "reasoning_content": text}

    def variables(self, thinking: bool | None, effort: str | None) -> Json:
        """These wishes, in the template's own words."""
        variables: Json = {} if thinking is None else dict.fromkeys(self._switches, thinking)
        effort = nearest_effort(effort, self.template.efforts)
        return variables | ({"reasoning_effort": effort} if effort else {})

    def without_thinking(self, prompt: str) -> str:
        """For a template that has no switch: the prompt, with the thinking already over."""
        markers = self.markers
        if self._switches or not markers.thinking or not self._mentions(markers.thinking):
            return prompt
        opening = {"no": None, "may": markers.thinking + "\n", "open": ""}[self.thinking_after(prompt, "")]
        return prompt if opening is None else f"{prompt}{opening}\n{markers.thinking_end}\n\n"

    def thinking_after(self, prompt: str, begun: str) -> Thinking:
        """`begun` is the message that the answer continues, if any."""
        opener = self.markers.thinking.rstrip()
        end = self.markers.thinking_end
        if not opener:
            return "no"
        if prompt.rstrip().endswith(opener) or begun.rfind(opener) > begun.rfind(end):
            return "open"
        return "no" if begun or prompt.rstrip().endswith(end) else "may"

    def needs_parser(self, turn: Turn) -> bool:
        """If not, the whole answer is text."""
        return turn.calls != "none" or turn.thinking != "no"

    def _without_images(self, message: Json) -> Json:
        return self.saying(message | {"content": ""}, conversation.text_of(message["content"]))

    def _with_answers_after_results(self, messages: list[Json]) -> list[Json]:
        """Agents send reminders and interruptions straight after a tool's result, which Mistral's templates refuse."""
        shown: list[Json] = []
        for message in messages:
            if message["role"] == "user" and shown and shown[-1]["role"] == "tool":
                shown.append(self.saying({"role": "assistant"}, _AFTER_RESULTS))
            shown.append(message)
        return shown

    def _with_tools_as_text(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """In the first question, since some templates take no system message."""
        functions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        listed = "\n".join(["You have these tools:", *functions, self.how_to_call])
        for place, message in enumerate(messages):
            if message["role"] == "user":
                question = self.saying(message, f"{listed}\n\n{conversation.text_of(message['content'])}")
                return [*messages[:place], question, *messages[place + 1 :]]
        return messages

    def saying(self, message: Json, text: str) -> Json:
        """The message with this text after its images, in a shape that the template prints."""
        if parts := images.parts_of(message.get("content", "")):
            return message | {"content": [*parts, {"type": "text", "text": text}]}
        content = conversation.shaped(text, self.tokenizer, self.template.has_tools, message["role"])
        return message | {"content": content}

    def _mentions(self, *texts: str) -> bool:
        return any(text in self.template.source for text in texts)
