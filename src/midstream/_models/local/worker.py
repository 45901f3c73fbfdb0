"""The engine's own process. Loading a model holds the GIL throughout, so a thread would not do.

Each line of standard input is `[id, settings]`, which starts a reply, or `[id, null]`, which cancels it.
Each line of standard output is `[id, kind, value]`; an `id` of null speaks to every open reply.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from midstream._core.errors import BadRequestError, ContextTooLongError, MidstreamError, ModelError
from midstream._models.local.weights import locate

# Above this many bytes, weights are cut to 8 bits. Below it, full precision reads prompts faster.
_SMALL_MODEL = 1_000_000_000


class _Worker:
    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # what the libraries print must not pass for a message
        self._writing = threading.Lock()
        self._asking = threading.Lock()  # the runner takes one thread at a time; its streams do not mind
        self._wanted: set[int] = set()
        self._loaded = threading.Event()
        self._runner: Any = None

    def listen(self) -> None:
        for line in sys.stdin:
            id, settings = json.loads(line)
            if settings is None:
                self._wanted.discard(id)
            else:
                self._wanted.add(id)
                threading.Thread(target=self._answer, args=(id, settings)).start()
        os._exit(0)  # the parent has gone

    def load(self, name: str) -> None:
        try:
            self._runner = _runner(locate(name))
        except BaseException as error:  # a panic in Rust is no Exception
            if not isinstance(error, MidstreamError):
                error = ModelError(
                    f"Could not load {name}: {str(error).strip()}\n"
                    "Check that its files are whole, and that mistral.rs supports this kind of model."
                )
            self._send(None, "error", [type(error).__name__, str(error)])
            os._exit(1)
        self._loaded.set()

    def _answer(self, id: int, settings: dict[str, Any]) -> None:
        self._loaded.wait()
        try:
            if id in self._wanted:
                self._generate(id, settings)
        except BaseException as error:
            failure = self._explained(str(error).strip())
            self._send(id, "error", [type(failure).__name__, str(failure)])

    def _generate(self, id: int, settings: dict[str, Any]) -> None:
        from mistralrs import ChatCompletionRequest

        request = ChatCompletionRequest(model="default", stream=True, enable_thinking=False, **settings)
        with self._asking:
            chunks = self._runner.send_chat_completion_request(request)
        for chunk in chunks:
            if id not in self._wanted:
                return  # the engine stops a reply whose stream is dropped
            choice = chunk.choices[0]
            if choice.delta.content:
                self._send(id, "text", choice.delta.content)
            if choice.finish_reason:
                usage = chunk.usage
                cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
                self._send(
                    id, "end", [choice.finish_reason, usage.prompt_tokens, usage.completion_tokens, cached]
                )
                return
        raise RuntimeError("it ended the reply without a reason")

    def _explained(self, problem: str) -> ModelError:
        if "sequence length is greater" in problem:
            with self._asking:
                window = self._runner.max_sequence_length()
            return ContextTooLongError(
                f"The prompt does not fit the model's window of {window:,} tokens. "
                "Shorten it, or use a model with a larger window."
            )
        return BadRequestError(f"The embedded engine could not answer: {problem}")

    def _send(self, id: int | None, kind: str, value: object) -> None:
        with self._writing:
            print(json.dumps([id, kind, value]), file=self._output, flush=True)


def _runner(path: Path) -> Any:
    from mistralrs import ModelDType, Runner, Which

    which: Any
    quantisation = None
    if path.is_file():
        which = Which.GGUF(quantized_model_id=str(path.parent), quantized_filename=path.name)
    elif sum(file.stat().st_size for file in path.glob("*.safetensors")) < _SMALL_MODEL:
        which = Which.Plain(str(path), dtype=ModelDType.F32)
    else:
        which, quantisation = Which.Plain(str(path)), "Q8_0"
    # Its search, shell and code execution are off unless they are configured here.
    return Runner(which, in_situ_quant=quantisation, token_source="none")


if __name__ == "__main__":
    worker = _Worker()
    threading.Thread(target=worker.load, args=(sys.argv[1],)).start()
    worker.listen()
