"""Streams one answer from the model `smollm2` over V2 gRPC, with Triton's client."""

import argparse
import json
import queue
import sys
import time

import numpy as np
import tritonclient.grpc as triton

MODEL = "smollm2"
PATIENCE_SECONDS = 60  # for a server that does not answer at all; one that is loading may take as long as it needs


def wait_until_ready(client: triton.InferenceServerClient) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            if client.is_model_ready(MODEL):
                return
            if client.is_server_ready() and not client.is_model_ready(MODEL):
                sys.exit(f"{MODEL} failed to load; the server's log has the cause")
            deadline = time.monotonic() + 2
        except triton.InferenceServerException as error:
            if error.status() != "StatusCode.UNAVAILABLE" or time.monotonic() > deadline:
                sys.exit(f"cannot reach {MODEL}: {error.message()}")
        time.sleep(0.25)


def tensor(name: str, value: str | bool) -> triton.InferInput:
    datatype, dtype = ("BOOL", bool) if isinstance(value, bool) else ("BYTES", object)
    return triton.InferInput(name, [1], datatype).set_data_from_numpy(np.array([value], dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--port", type=int, default=8081, help="the gRPC port (default: %(default)s)")
    args = parser.parse_args()
    inputs = [
        tensor("text_input", f"<|im_start|>user\n{args.question}<|im_end|>\n<|im_start|>assistant\n"),
        tensor("sampling_parameters", json.dumps({"max_tokens": 100, "temperature": 0})),
        tensor("stream", True),
    ]
    responses: queue.SimpleQueue = queue.SimpleQueue()
    retry_soon = [("grpc.max_reconnect_backoff_ms", 1000)]
    with triton.InferenceServerClient(f"127.0.0.1:{args.port}", channel_args=retry_soon) as client:
        wait_until_ready(client)
        print(f"> {args.question}")
        client.start_stream(lambda result, error: responses.put((result, error)))
        client.async_stream_infer(MODEL, inputs)
        while True:
            result, error = responses.get()
            if error:
                sys.exit(str(error))
            print(result.as_numpy("text_output")[0].decode(), end="", flush=True)
            if result.get_response().parameters["triton_final_response"].bool_param:
                break
        print()


if __name__ == "__main__":
    main()
