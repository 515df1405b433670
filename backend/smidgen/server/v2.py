"""What a V2 call means, whichever transport brought it: Triton's vLLM tensors to a Request, and Deltas back."""

import asyncio
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic_core import to_json

from smidgen.bounded_json import parse_json
from smidgen.errors import InvalidRequest
from smidgen.request import Delta, Request, check_prompt_types
from smidgen.sampling import SamplingParams
from smidgen.server.tensors import INPUTS, OUTPUTS
from smidgen.validation import unknown_name

MODEL_VERSION = "1"
MAX_ID_LENGTH = 1024  # each response of a stream repeats it

_RETURN_FLAGS = {name: name.removeprefix("return_") for name in INPUTS if name.startswith("return_")}
_NEED_LOGPROBS = {"cumulative_logprob", "logprobs", "output_logprobs"}
_INLINE_LOGPROBS = 64  # those of more tokens are written out on a thread


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = parse_json(text, what)
    except ValueError as error:
        raise InvalidRequest(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequest(f"{what} must be a JSON object, not {reprlib.repr(parsed)}")
    return parsed


def _is_same(first: Any, second: Any) -> bool:
    """A number or a boolean equals its own text, but two texts must be alike in case too."""
    return first == second or (type(first) is not type(second) and str(first).lower() == str(second).lower())


def merge_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from two places. Neither may overrule the other in silence."""
    for key in first.keys() & second.keys():
        if not _is_same(first[key], second[key]):
            raise InvalidRequest(f"{key} is given twice, as {reprlib.repr(first[key])} and {reprlib.repr(second[key])}")
    return {**first, **second}


def check_output_parameters(name: str, parameters: Iterable[str]) -> None:
    if others := sorted(set(parameters) - {"binary_data"}):
        raise InvalidRequest(f"the parameter {others[0]} of the output {name} is not supported")


def _flag(name: str, value: Any, default: bool = False) -> bool:
    if value is None:
        return default
    if (text := str(value).lower()) not in ("true", "false", "1", "0"):
        raise InvalidRequest(f"{name} must be true or false, not {reprlib.repr(value)}")
    return text in ("true", "1")


class Call:
    """One inference request, and the state that its responses need."""

    def __init__(
        self,
        inputs: Mapping[str, Any],
        parameters: Mapping[str, Any],
        outputs: Iterable[str],
        stream_by_default: bool = False,
        adapter: str | None = None,
    ) -> None:
        """`adapter` is the one that was named in place of the model."""
        # A setting may come as a tensor or as a parameter.
        settings = merge_settings(inputs, parameters)
        given = {name: settings.pop(name, None) for name in INPUTS}
        settings.pop("binary_data_output", None)  # a preference, which tritonclient states by default
        for name in ("priority", "timeout"):  # tritonclient's arguments for Triton's own scheduler; 0 is unset
            if settings.pop(name, None):
                raise InvalidRequest(
                    f"the parameter {name} is not supported: requests are served in order until cancelled"
                )
        empty_final = "triton_enable_empty_final_response"
        self.wants_empty_final = _flag(empty_final, settings.pop(empty_final, None))
        self.stream = _flag("stream", given["stream"], stream_by_default)

        flagged = [output for flag, output in _RETURN_FLAGS.items() if _flag(flag, given[flag])]
        self._outputs = list(dict.fromkeys([*outputs, "text_output", *flagged]))
        for name in self._outputs:
            if name not in OUTPUTS:
                raise InvalidRequest(unknown_name("output", name, OUTPUTS))

        text, ids = given["text_input"], given["input_ids"]
        if (text is None) == (ids is None):
            raise InvalidRequest("a request needs either text_input or input_ids, and not both")
        check_prompt_types("text_input", text, "input_ids", ids)
        self.request = Request(text, ids, self._sampling(given["sampling_parameters"], settings, adapter))

        # The caller's own text, and not what preprocess makes of it.
        exclude = _flag("exclude_input_in_output", given["exclude_input_in_output"], default=self.stream)
        self._echo = "" if exclude or text is None else text
        self._cumulative_logprob = 0.0

    def _sampling(self, as_json: Any, settings: dict[str, Any], adapter: str | None) -> SamplingParams:
        if as_json is None or as_json == "":
            as_json = {}
        elif isinstance(as_json, str):
            as_json = json_object(as_json, "sampling_parameters")
        elif not isinstance(as_json, dict):
            raise InvalidRequest(f"sampling_parameters must be a JSON object, not {reprlib.repr(as_json)}")
        settings = merge_settings(as_json, settings)
        if adapter:
            if (other := settings.get("lora_name")) not in (None, "", adapter):
                raise InvalidRequest(f"{adapter} is an adapter, so lora_name cannot be {reprlib.repr(other)}")
            settings["lora_name"] = adapter
        if settings.get("logprobs") is None and _NEED_LOGPROBS.intersection(self._outputs):
            settings["logprobs"] = 0
        if settings.get("prompt_logprobs") is None and "prompt_logprobs" in self._outputs:
            settings["prompt_logprobs"] = 0
        return SamplingParams(**settings)

    def refuse_stream(self, alternative: str) -> None:
        if self.stream:
            raise InvalidRequest(f"stream is true, but this call has one response; use {alternative}")

    async def outputs(self, delta: Delta, token_text: Callable[[int], str]) -> dict[str, list[Any]]:
        """The tensors of the next response."""
        text, self._echo = self._echo + delta.text, ""
        self._cumulative_logprob += sum(delta.logprobs)
        values: dict[str, list[Any]] = {
            "text_output": [text],
            "finish_reason": [str(delta.finish_reason)],  # "None" until the end, as Triton has it
            "cumulative_logprob": [self._cumulative_logprob],
            "num_input_tokens": [delta.num_prompt_tokens],
            "num_output_tokens": [len(delta.token_ids)],
            "output_ids": delta.token_ids,
            "output_logprobs": delta.logprobs,
            "prompt_logprobs": delta.prompt_logprobs,
        }
        if "logprobs" in self._outputs:
            if len(delta.top_logprobs) <= _INLINE_LOGPROBS:
                values["logprobs"] = [_logprobs_json(delta, token_text)]
            else:
                values["logprobs"] = [await asyncio.to_thread(_logprobs_json, delta, token_text)]
        return {name: values[name] for name in self._outputs}


def _logprobs_json(delta: Delta, token_text: Callable[[int], str]) -> str:
    positions = []
    for chosen, logprob, top in zip(delta.token_ids, delta.logprobs, delta.top_logprobs, strict=False):
        ranks = {token_id: rank for rank, token_id in enumerate(top, 1)}
        position = {
            token_id: {"logprob": value, "rank": ranks.get(token_id), "decoded_token": token_text(token_id)}
            for token_id, value in ({chosen: logprob} | top).items()
        }
        positions.append(to_json(position, inf_nan_mode="null").decode())  # one long call would stop other threads
    return f"[{','.join(positions)}]"
