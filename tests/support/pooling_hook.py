import smidgen


class Hooked(smidgen.Predictor):
    """Each of its hooks acts where a header asks for that."""

    async def preprocess(self, request, headers=None):
        request = await super().preprocess(request, headers)
        request.prompt = headers.get("x-text", request.prompt)
        if "x-query" in headers:
            request.pooling = request.pooling.replace(query=headers["x-query"])
        return request

    def postprocess(self, delta, headers=None):
        if "x-negated" in headers:
            delta.pooled = -delta.pooled
        return delta
