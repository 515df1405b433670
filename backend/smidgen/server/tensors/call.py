"""What a V2 call means, whichever transport brought it: Triton's vLLM tensors to a Request, and Deltas back."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic_core import to_json

from smidgen.contracts.request import Delta, Request, check_prompt_types
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.validation import unknown_name
from smidgen.errors import InvalidRequest
from smidgen.server.answer_size import check_echo
from smidgen.server.tensors.values import INPUTS, OUTPUTS, OutputTensors
from smidgen.server.transport.settings import json_object, merge_settings, read_count, read_flag, with_adapter
from smidgen.server.transport.writing import written

_RETURN_FLAGS = {name: name.removeprefix("return_") for name in INPUTS if name.startswith("return_")}
_NEED_LOGPROBS = {"cumulative_logprob", "logprobs", "output_logprobs"}


def check_output_parameters(name: str, parameters: Iterable[str]) -> None:
    if others := sorted(set(parameters) - {"binary_data"}):
        raise InvalidRequest(f"the parameter {others[0]} of the output {name} is not supported")


class InferCall:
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
        settings.pop("binary_data_output", None)  # the transport's business
        if settings.pop("timeout", None):  # tritonclient's argument for Triton's own scheduler; 0 is unset
            raise InvalidRequest("the parameter timeout is not supported: a request waits until it is cancelled")
        empty_final = "triton_enable_empty_final_response"
        self.wants_empty_final = read_flag(empty_final, settings.pop(empty_final, None))
        self.stream = read_flag("stream", given["stream"], stream_by_default)

        flagged = [output for flag, output in _RETURN_FLAGS.items() if read_flag(flag, given[flag])]
        self._outputs = list(dict.fromkeys([*outputs, "text_output", *flagged]))
        for name in self._outputs:
            if name not in OUTPUTS:
                raise InvalidRequest(unknown_name("output", name, OUTPUTS))

        text = given["text_input"]
        ids = given["input_ids"]
        if (text is None) == (ids is None):
            raise InvalidRequest("a request needs either text_input or input_ids, and not both")
        check_prompt_types("text_input", text, "input_ids", ids)
        settings = merge_settings(_sampling_parameters(given["sampling_parameters"]), settings)
        self.n = read_count("n", settings.pop("n", None), default=1)
        self.best_of = read_count("best_of", settings.pop("best_of", None), default=self.n)
        self._check_counts()
        self.request = Request(text, ids, self._sampling(settings, adapter), images=_images(given["image"]))

        # The caller's own text, and not what preprocess makes of it.
        exclude = read_flag("exclude_input_in_output", given["exclude_input_in_output"], default=self.stream)
        self._echo = "" if exclude or text is None else text
        check_echo(self._echo, self.n)
        self._echoed: set[int] = set()
        self._cumulative_logprobs: dict[int, float] = defaultdict(float)

    def _check_counts(self) -> None:
        if self.best_of < self.n:
            raise InvalidRequest(f"best_of must be at least n ({self.n}), not {self.best_of}")
        if self.best_of > self.n and self.stream:
            raise InvalidRequest("best_of above n cannot be streamed, since the best are known only at the end")
        ragged = [name for name in self._outputs if OUTPUTS[name].length != 1]
        if self.n > 1 and ragged:
            raise InvalidRequest(f"the output {ragged[0]} holds one answer, so it excludes n above 1")

    def _sampling(self, settings: dict[str, Any], adapter: str | None) -> SamplingParams:
        settings = with_adapter(settings, adapter)
        if settings.get("logprobs") is None and (self.best_of > self.n or _NEED_LOGPROBS.intersection(self._outputs)):
            settings["logprobs"] = 0
        if settings.get("prompt_logprobs") is None and "prompt_logprobs" in self._outputs:
            settings["prompt_logprobs"] = 0
        sampling = SamplingParams(**settings)
        if sampling.prompt_logprobs:
            raise InvalidRequest("prompt_logprobs above 0 is not supported: V2 has no tensor for the alternatives")
        return sampling

    def refuse_stream(self, alternative: str) -> None:
        if self.stream:
            raise InvalidRequest(f"stream is true, but this call has one response; use {alternative}")

    async def outputs(
        self, delta: Delta, token_text: Callable[[int], str], answer: int = 0, echo: bool = True
    ) -> OutputTensors:
        """The tensors for the next part of one answer. The prompt leads its first part that has `echo`."""
        text = delta.text
        if echo and answer not in self._echoed:
            self._echoed.add(answer)
            text = self._echo + text
        self._cumulative_logprobs[answer] += sum(delta.logprobs)
        values: OutputTensors = {
            "text_output": [text],
            "finish_reason": [str(delta.finish_reason)],  # "None" until the end, as Triton has it
            "cumulative_logprob": [self._cumulative_logprobs[answer]],
            "num_input_tokens": [delta.num_prompt_tokens],
            "num_output_tokens": [len(delta.token_ids)],
            "output_ids": delta.token_ids,
            "output_logprobs": delta.logprobs,
            "prompt_logprobs": delta.prompt_logprobs,
        }
        if "logprobs" in self._outputs:
            values["logprobs"] = [await written(lambda: _logprobs_json(delta, token_text), len(delta.top_logprobs))]
        return {name: values[name] for name in self._outputs}


def _images(given: Any) -> list[str | bytes]:
    """Triton's are base64, which is ASCII. Other bytes are a file itself."""
    images = [] if given is None else given if isinstance(given, list) else [given]
    if not all(isinstance(image, str | bytes) for image in images):
        raise InvalidRequest(f"image must hold strings of base64, not {reprlib.repr(given)}")
    return [image.decode() if isinstance(image, bytes) and image.isascii() else image for image in images]


def _sampling_parameters(given: Any) -> dict[str, Any]:
    if given is None or given == "":
        return {}
    if isinstance(given, str):
        return json_object(given, "sampling_parameters")
    if not isinstance(given, dict):
        raise InvalidRequest(f"sampling_parameters must be a JSON object, not {reprlib.repr(given)}")
    return given


def _logprobs_json(delta: Delta, token_text: Callable[[int], str]) -> str:
    pieces = ["["]
    for chosen, logprob, top in zip(delta.token_ids, delta.logprobs, delta.top_logprobs, strict=False):
        ranks = {token_id: rank for rank, token_id in enumerate(top, 1)}
        position = {
            token_id: {"logprob": value, "rank": ranks.get(token_id), "decoded_token": token_text(token_id)}
            for token_id, value in ({chosen: logprob} | top).items()
        }
        comma = "," if len(pieces) > 1 else ""
        pieces.append(comma + to_json(position, inf_nan_mode="null").decode())  # one long call would stop other threads
    return "".join([*pieces, "]"])
