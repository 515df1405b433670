"""A model's tokenizer, set up by transformers and then called directly."""

import contextlib
import functools
import logging
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from smidgen.contracts.messages import Vocabulary
from smidgen.engine.text import generation_config, kimi_vocabulary, tekken_vocabulary
from smidgen.engine.text.byte_letters import BYTE_OF_LETTER
from smidgen.engine.text.control_tokens import ControlTokens, Span, unmarked, with_marks_unescaped
from smidgen.errors import CheckpointError, InvalidRequest
from smidgen.files.model_folder import PROCESSOR_TEMPLATE, read_json
from smidgen.files.text import read_text

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEXT_FILES = (
    "added_tokens.json", "chat_template.jinja", "config.json", "merges.txt", "special_tokens_map.json",
    "tokenizer.json", "tokenizer_config.json", "vocab.json",
)  # fmt: skip


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` takes the place of all that the folder has."""
        self.sampling_defaults = generation_config.sampling_defaults(folder)
        self._loaded = loaded = _load(folder)
        if chat_template is not None:
            loaded.chat_template = chat_template
        elif not loaded.chat_template:
            loaded.chat_template = _processor_template(folder)
        try:
            bos_id = loaded.bos_token_id
            eos_id = loaded.eos_token_id
        except RecursionError:  # transformers falls back on unk_token, which is no token either
            raise CheckpointError(
                f"{folder}: bos_token, eos_token and unk_token in tokenizer_config.json must be in the vocabulary"
            ) from None
        self._backend = loaded.backend_tokenizer
        # tokenizer.json may carry the settings of a training run, which transformers too turns off.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.eos_ids = generation_config.eos_ids(folder, added_ids=added.keys())
        if eos_id is not None:
            self.eos_ids |= {eos_id}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.bos = [] if bos_id is None else [bos_id]
        self._backend_adds_bos = bool(self.bos) and self._backend.encode("").ids[:1] == self.bos
        stated = _stated_bos(folder)
        self._adds_bos = self._backend_adds_bos if stated is None else stated
        self._adds_eos = [eos_id] if eos_id is not None and _states_eos(folder) else []
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._backend.decode(self._anchor, skip_special_tokens=False))
        self.vocabulary = functools.cache(self._vocabulary)
        self.token_text = functools.cache(lambda token_id: self.decode([token_id]))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text)
        if not add_special_tokens:
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        ids = self._backend.encode_batch_fast([text])[0].ids  # unlike encode(), this lets other threads run
        if self._backend_adds_bos:
            del ids[0]
        # A caller who applied the chat template has already written BOS.
        return self.bos + ids if self._adds_bos and ids[:1] != self.bos else ids

    def encode_whole(self, text: str, second: str | None = None) -> list[int]:
        """Of a text or a pair that nothing will continue, so with any EOS that the model was trained with."""
        if second is None:
            ids = self.encode(text)
        else:
            _check_unicode(text + second)
            ids = self._backend.encode_batch_fast([(text, second)])[0].ids
        return ids if ids[-1:] == self._adds_eos else ids + self._adds_eos

    def encode_with_spans(self, text: str, add_special_tokens: bool) -> tuple[list[int], list[Span]]:
        """The ids as encode() gives them, and the characters that each covers. An added token covers none."""
        encoding = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        first = int(add_special_tokens and self._backend_adds_bos)
        ids = encoding.ids[first:]
        spans = encoding.offsets[first:]
        bos = self.bos if add_special_tokens and self._adds_bos and ids[:1] != self.bos else []
        return bos + ids, [(0, 0)] * len(bos) + spans

    def encode_chat(self, prompt: str) -> list[int]:
        """Of what render_chat() gave. Nothing is added at either end: that is for the template to do."""
        _check_unicode(prompt)
        if self._control_tokens.has_typed(prompt):
            return self._control_tokens.encode(prompt)
        return self._backend.encode_batch_fast([unmarked(prompt)], add_special_tokens=False)[0].ids

    def encode_chat_with_spans(self, prompt: str) -> tuple[list[int], list[Span]]:
        """The spans are in the prompt without its marks."""
        if self._control_tokens.has_typed(prompt):
            return self._control_tokens.encode_with_spans(prompt)
        return self.encode_with_spans(unmarked(prompt), add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        """The text that `ids` add to earlier text. Decoded alone, they would lose SentencePiece's leading space."""
        return self._backend.decode(self._anchor + ids, skip_special_tokens=False)[self._anchor_length :]

    def decode_whole(self, ids: list[int]) -> str:
        """Of a text from its start."""
        return self._backend.decode_batch([ids], skip_special_tokens=False)[0]  # which lets other threads run

    def token_name(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return self._backend.id_to_token(token_id)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text's UTF-8, which may be only a part of a character."""
        text = self.token_text(token_id)
        if "\ufffd" in text:
            spelt = self._backend.id_to_token(token_id)
            if single := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelt):  # SentencePiece's fallback
                return bytes.fromhex(single[1])
            if BYTE_OF_LETTER.keys() >= set(spelt):
                return bytes(map(BYTE_OF_LETTER.__getitem__, spelt))
        return text.encode()

    def ordinary_tokens(self, other: "Tokenizer") -> dict[str, int]:
        """The vocabulary without the ids that either tokenizer gives to an added token."""
        added = {*self.added_ids.values(), *other.added_ids.values()}
        return {token: at for token, at in self._backend.get_vocab(with_added_tokens=False).items() if at not in added}

    @property
    def has_template(self) -> bool:
        return bool(self._loaded.chat_template)

    def use_template(self, template: str) -> None:
        """Its source, or the name of one of the folder's, in place of all that it had."""
        self._loaded.chat_template = self._loaded.get_chat_template(template)
        self.__dict__.pop("_control_tokens", None)

    def chat_template(self, has_tools: bool) -> str:
        try:
            return self._loaded.get_chat_template(tools=[] if has_tools else None)
        except ValueError:
            raise InvalidRequest(
                "this model has no chat template, so it takes only plain prompts; "
                "to give it one, set chat_template, or put chat_template.jinja in its folder"
            ) from None

    def render_chat(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None, **options: Any) -> str:
        """The prompt for encode_chat(), in which the control tokens that the caller typed are marked.

        `options` are those of transformers' apply_chat_template, and the template's own variables.
        """
        template = self.chat_template(bool(tools))
        control = self._control_tokens
        messages = [control.marked_message(message) for message in messages]
        tools = control.marked(tools)
        options = {name: control.marked(value) for name, value in options.items()}
        try:
            text = self._loaded.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template refuses with raise_exception(), or fails on what it did not expect
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from None
        return with_marks_unescaped(text)

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        templates = self._loaded.chat_template or ""
        source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        return ControlTokens(self._backend, source, self.eos_ids)

    def _vocabulary(self, model_size: int) -> Vocabulary:
        """For grammars."""
        if not (eos_ids := tuple(sorted(token_id for token_id in self.eos_ids if 0 <= token_id < model_size))):
            raise InvalidRequest("structured output needs an EOS token to end on, and this model has none")
        return Vocabulary(self._backend.to_str(), max(model_size, self._backend.get_vocab_size()), eos_ids)


def keep_torch_from_transformers() -> None:
    """For a process that wants only tokenizers of it. transformers otherwise imports torch, which takes seconds."""
    if "torch" in sys.modules:
        return
    # It says so now, and again when an image processor is imported.
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in str(record.msg))
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with contextlib.suppress(Exception):  # loading a tokenizer will say what is wrong
            from transformers.utils import is_torch_available

            is_torch_available()  # it keeps the answer
    finally:
        del sys.modules["torch"]


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"the prompt is not valid Unicode at character {error.start}") from None


def _processor_template(folder: Path) -> str | None:
    path = folder / PROCESSOR_TEMPLATE
    template = read_json(path).get("chat_template") if path.exists() else None
    if not isinstance(template, str | None):
        raise CheckpointError(f"{path}: chat_template must be a string")
    return template


def _stated_bos(folder: Path) -> bool | None:
    """Whether a Llama or Gemma tokenizer's settings ask for BOS; None leaves that to tokenizer.json.

    These models were trained under transformers 4, where add_bos_token overrules tokenizer.json. Version 5 ignores it.
    """
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    if not re.search("(llama|gemma)tokenizer", str(settings.get("tokenizer_class")), re.IGNORECASE):
        return None
    return settings.get("add_bos_token", None if (folder / "tokenizer.json").exists() else True)


def _states_eos(folder: Path) -> bool:
    """As with BOS, transformers 5 ignores add_eos_token. An embedding is pooled from that token."""
    path = folder / "tokenizer_config.json"
    return path.exists() and read_json(path).get("add_eos_token") is True


@contextlib.contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a view of it in the one encoding and format that transformers and tokenizers read."""
    recoded = {}
    for name in _TEXT_FILES:
        with contextlib.suppress(OSError):  # whoever needs the file will say what is wrong
            text = read_text(folder / name)
            if text != (folder / name).read_text("utf-8", errors="replace"):
                recoded[name] = text
    recoded |= kimi_vocabulary.converted_files(folder) or tekken_vocabulary.converted_files(folder)
    if not recoded:
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for name, text in recoded.items():
            Path(view, name).write_text(text, "utf-8")
        for path in folder.iterdir():
            if path.name not in recoded:
                Path(view, path.name).symlink_to(path.absolute())
        yield Path(view)


def _load(folder: Path) -> Any:
    with _in_plain_utf8(folder) as plain:
        return _load_plain(plain, folder)


def _load_plain(plain: Path, folder: Path) -> Any:
    # Without any of these, transformers makes up an empty vocabulary.
    if not any((plain / name).exists() for name in _VOCABULARY_FILES):
        raise CheckpointError(f"{folder} has no tokenizer: it needs one of {', '.join(_VOCABULARY_FILES)}")
    # This takes seconds, so it waits until the worker is loading too.
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # It is told only the family, since its checks of a whole config.json refuse some models that we serve.
    settings = read_json(folder / "config.json")
    kind = str(settings.get("model_type"))
    family = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401 (its `get` is not lazy)
    try:
        loaded = AutoTokenizer.from_pretrained(
            plain,
            config=family(tokenizer_class=settings.get("tokenizer_class")),
            trust_remote_code=False,
            local_files_only=True,
            mistral_format=False,  # or tekken.json wins wherever mistral-common happens to be installed
        )
    except Exception as error:  # damaged files raise errors of every type
        cause = " ".join(str(error).split())
        # transformers' last guess is that it is tiktoken's file, which hides the cause.
        if re.search(r"tiktoken|tokenizer\.model", cause) and not (folder / "tokenizer.json").exists():
            raise CheckpointError(
                f"{folder} has no tokenizer.json, and its tokenizer.model cannot be converted. "
                "It may be damaged: fetch it again, or add the base model's tokenizer.json"
            ) from None
        raise CheckpointError(f"cannot load the tokenizer in {folder}: {type(error).__name__}: {cause}") from None
    if not hasattr(loaded, "backend_tokenizer"):
        raise CheckpointError(f"{folder} has a {type(loaded).__name__}, which must be converted to tokenizer.json")
    # transformers 5 gives each class its usual rules, and the model was trained with those in the file.
    if (plain / "tokenizer.json").exists():
        backend = loaded.backend_tokenizer
        own = backend.from_file(str(plain / "tokenizer.json"))
        for part in ("model", "normalizer", "pre_tokenizer", "decoder"):
            setattr(backend, part, getattr(own, part))
    return loaded
