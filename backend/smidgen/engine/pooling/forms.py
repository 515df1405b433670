"""The form of a pooling model's prompt: a plain text or pair, or the messages of a template."""

import logging
from typing import Any

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.pooling.params import PoolingParams
from smidgen.contracts.pooling.spec import LogitScore, Pooling
from smidgen.contracts.validation import unknown_name
from smidgen.engine.text.tokenizer import Tokenizer
from smidgen.errors import ConfigError, InvalidRequest

log = logging.getLogger(__name__)

# Qwen3-Reranker was trained on this prompt. Its first uploads, and most copies, have only Qwen3's template for chats.
_QWEN_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_TEMPLATE = (
    _QWEN_OPENING + f"<Instruct>: {{{{ messages[0].content if messages | length > 2 else '{_QWEN_INSTRUCTION}' }}}}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    "{{ '<|im_end|>\\n<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
)
_QWEN_TOKENS = {"<|im_start|>", "<|im_end|>", "<think>", "</think>"}
# They are settings of sentence-transformers' own call, and no variables of the template.
_NOT_VARIABLES = ("chat_template", "max_length", "padding", "restore_suffix", "truncation")
_PROBE = PoolingParams(task="rerank", query="[a query]")
_PROBED_TEXT = "[a text]"


class PromptForm:
    def __init__(self, pooling: Pooling, tokenizer: Tokenizer, config: ModelConfig) -> None:
        """It may give the tokenizer another template."""
        self._form = pooling.form
        self._tokenizer = tokenizer
        stated = {key: value for key, value in self._form.template_options.items() if key not in _NOT_VARIABLES}
        self._variables = stated | config.chat_template_kwargs
        if (named := self._form.template_options.get("chat_template")) and not config.chat_template:
            tokenizer.use_template(str(named))
        self._uses_template = bool(config.chat_template or self._form.uses_template)
        self._pairs_use_template = self._uses_template
        if self._uses_template:
            self._check_template(_PROBE if pooling.task == "rerank" else PoolingParams())
        elif pooling.task == "rerank" and self._form.uses_template is None:
            self._pairs_use_template = self._find_template_for_pairs(pooling)

    def ids(self, text: str, params: PoolingParams) -> list[int]:
        if self._is_templated(params):
            return self._tokenizer.encode_chat(self._rendered(text, params))
        lead = self._lead(params)
        parts = [lead + text] if params.query is None else [lead + params.query, text]
        return self._tokenizer.encode_whole(*(part.lower() if self._form.lower_case else part for part in parts))

    def pooled_from(self, params: PoolingParams) -> int:
        """The first position that is pooled. Some models leave out the prompt that leads a text."""
        lead = self._lead(params)
        if self._form.pools_prompt or not lead or self._is_templated(params):
            return 0
        ids = self._tokenizer.encode_whole(lead)
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.special_ids)

    def _is_templated(self, params: PoolingParams) -> bool:
        if params.query is None:
            return self._uses_template
        # The model card of Qwen3-Reranker has callers write the prompt around the query and the document themselves.
        return self._pairs_use_template and not params.query.startswith(_QWEN_OPENING)

    def _lead(self, params: PoolingParams) -> str:
        prompts = self._form.prompts
        if params.prompt_name is None:
            return self._form.default_prompt if params.instruction is None else params.instruction
        if not prompts:
            raise InvalidRequest("prompt_name is not supported by this model, whose files name no prompts")
        if params.prompt_name not in prompts:
            raise InvalidRequest(f"prompt_name: {unknown_name('prompt', params.prompt_name, prompts)}")
        return prompts[params.prompt_name]

    def _rendered(self, text: str, params: PoolingParams) -> str:
        """The roles are those of sentence-transformers and vLLM. vLLM's templates take the instruction by name."""
        lead = self._lead(params)
        turns = [("system", lead)] if lead else []
        turns += [("user", text)] if params.query is None else [("query", params.query), ("document", text)]
        messages = [{"role": role, "content": self._content(each)} for role, each in turns]
        instruction = {"instruction": params.instruction} if params.instruction else {}
        return self._tokenizer.render_chat(messages, None, **self._variables | instruction)

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._form.content_in_parts else text

    def _fault_of_template(self, probe: PoolingParams) -> str | None:
        try:
            rendered = self._rendered(_PROBED_TEXT, probe)
        except InvalidRequest as error:
            return str(error)
        if _PROBED_TEXT in rendered and (probe.query or "") in rendered:
            return None
        return f"it leaves out the messages whose role is {'query or document' if probe.query else 'user'}"

    def _check_template(self, probe: PoolingParams) -> None:
        if fault := self._fault_of_template(probe):
            raise ConfigError(f"the template cannot write this model's prompts, so set chat_template: {fault}")

    def _find_template_for_pairs(self, pooling: Pooling) -> bool:
        """For a reranker whose files do not say whether it takes one."""
        if not self._fault_of_template(_PROBE):
            return True
        is_causal = isinstance(pooling.head, LogitScore)
        if self._tokenizer.added_ids.keys() >= _QWEN_TOKENS and (is_causal or self._tokenizer.has_template):
            log.info("The model's template takes no query and document, so it is given Qwen3-Reranker's prompt.")
            self._tokenizer.use_template(_QWEN_TEMPLATE)
            return True
        if is_causal:  # after a bare pair, its next token is no answer
            self._check_template(_PROBE)
        return False
