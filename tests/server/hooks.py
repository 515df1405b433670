"""Predictor subclasses as users write them. The header x-hook picks what one does to a request."""

import dataclasses

import kserve.errors

import smidgen


class Hooked(smidgen.Predictor):
    async def preprocess(self, request, headers=None):
        hook = headers.get("x-hook")
        if hook == "before":
            request.prompt += "!"
        request = await super().preprocess(request, headers)
        match hook:
            case "after":
                request.prompt += "!"
            case "replace":
                request = dataclasses.replace(request, prompt=request.prompt + "!")
            case "ids":
                request.prompt_ids.append(ord("!"))
            case "shout":
                request.sampling = request.sampling.replace(logit_bias={ord("q"): 100})
            case "refuse":
                raise kserve.errors.InvalidInput("not that prompt")
            case "crash":
                raise KeyError("a secret")
            case "forget":
                return None
        return request

    def predict(self, request, headers=None):
        if headers.get("x-hook") == "canned":
            return [smidgen.Delta("can"), smidgen.Delta("ned")]
        if headers.get("x-hook") == "break":
            return self.break_midway(request, headers)
        return super().predict(request, headers)

    async def break_midway(self, request, headers):
        async for delta in super().predict(request, headers):
            yield delta
            raise smidgen.EngineError("broke midway")

    def postprocess(self, delta, headers=None):
        if headers.get("x-hook") == "shout":
            delta.text = f"<{delta.text.upper()}>"
        return delta
