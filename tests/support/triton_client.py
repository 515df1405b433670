"""Short forms for calls with Triton's real clients."""

import contextlib
import json
import queue

import numpy as np
import tritonclient.grpc


def tensors(client_module=tritonclient.grpc, **values):
    """Inputs by name. A dict becomes JSON, and a list an INT32 tensor."""
    inputs = []
    for name, value in values.items():
        if isinstance(value, bool):
            datatype, array = "BOOL", np.array([value])
        elif isinstance(value, list):
            datatype, array = "INT32", np.array(value, np.int32)
        else:
            datatype, array = "BYTES", np.array([json.dumps(value) if isinstance(value, dict) else value], object)
        options = {} if client_module is tritonclient.grpc else {"binary_data": False}
        inputs.append(client_module.InferInput(name, list(array.shape), datatype))
        inputs[-1].set_data_from_numpy(array, **options)
    return inputs


def text_of(result):
    return result.as_numpy("text_output")[0].decode()


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


class Stream:
    def __init__(self, client, headers):
        self.send = client.async_stream_infer
        self._responses = queue.SimpleQueue()
        client.start_stream(lambda result, error: self._responses.put(error or result), headers=headers)

    def receive(self):
        """The next response; raises it if it is an error."""
        response = self._responses.get(timeout=120)
        if isinstance(response, Exception):
            raise response
        return response

    def until_final(self):
        results = [self.receive()]
        while not is_final(results[-1]):
            results.append(self.receive())
        return results


@contextlib.contextmanager
def grpc_stream(server, headers=None):
    """A ModelStreamInfer call, which is cancelled at the end."""
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        try:
            yield Stream(client, headers)
        finally:
            client.stop_stream(cancel_requests=True)


def streamed_texts(server, model, prompt, headers=None, **sampling):
    with grpc_stream(server, headers) as stream:
        stream.send(model, tensors(text_input=prompt, stream=True, sampling_parameters=sampling))
        return [text_of(result) for result in stream.until_final()]
