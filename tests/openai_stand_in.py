"""A server on loopback that answers as vLLM does, from transformers' own model in real bfloat16."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers
from support import read_json, tensors
from torch import nn


class _Linear(nn.Linear):
    def forward(self, x):
        """What a bfloat16 product gives, at float32's speed."""
        return nn.functional.linear(
            x.float(), self.weight.float(), self.bias if self.bias is None else self.bias.float()
        ).to(x.dtype)


def _round_as_a_cache(module, stored, name, inverted):
    """Only the values, which RoPE does not touch."""
    scale = stored[f"{name}.v_scale"]

    def rounded(_, inputs, values):
        codes = (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        return (codes / scale if inverted else codes * scale).to(values.dtype)

    module.v_proj.register_forward_hook(rounded)


def model_of(folder, *, raw_codes=False, inverted_scale=False, **settings):
    """From a float folder, or an output for SDK 0.12 with 16-bit activations, without any of the package's code."""
    config, stored = read_json(folder / "config.json") | settings, tensors(folder)
    config.pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
    )
    for name, parameter in model.named_parameters():
        scale = 1 if raw_codes else stored.get(f"{name}_scale", torch.ones(())).bfloat16()
        parameter.data = stored[name].bfloat16() * scale
    for name, module in model.named_modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
        if f"{name}.v_scale" in stored:
            _round_as_a_cache(module, stored, name, inverted_scale)
    return model.eval().requires_grad_(False)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def _is_allowed(self):
        time.sleep(self.server.delay)
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self._send({"error": "Unauthorized"}, 401)
            return False
        return True

    def do_GET(self):
        if self._is_allowed():
            self._send({"data": [{"id": name, "max_model_len": self.server.length} for name in self.server.names]})

    def _prompt(self, body):
        tokenizer = self.server.tokenizer
        if "messages" in body:
            text = tokenizer.apply_chat_template(
                body["messages"], tools=body.get("tools"), tokenize=False, add_generation_prompt=True
            )
            return tokenizer(text, add_special_tokens=False).input_ids
        return body["prompt"] if isinstance(body["prompt"], list) else tokenizer(body["prompt"]).input_ids

    def _greedy(self, ids, count):
        cache, new = None, ids
        for _ in range(count):
            with self.server.busy:
                output = self.server.model(torch.tensor([new]), past_key_values=cache, use_cache=True, logits_to_keep=1)
            values, tokens = output.logits[0, -1].float().log_softmax(0).topk(5)
            cache, new = output.past_key_values, tokens[:1].tolist()
            yield {f"token_id:{token}": value for token, value in zip(tokens.tolist(), values.tolist(), strict=True)}

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        if not self._is_allowed():
            return
        ids = self._prompt(body)
        steps = self._greedy(ids, body["max_tokens"])
        if body.get("stream"):
            self.send_response(200)
            self.end_headers()
            for _ in steps:
                self.wfile.write(b'data: {"choices": [{"text": "a"}]}\n\n')
            self.wfile.write(b"data: [DONE]\n\n")
            return
        top = list(steps)
        logprobs = {"tokens": [next(iter(step)) for step in top], "top_logprobs": top}
        if "messages" in body:
            listed = [[{"token": token, "logprob": value} for token, value in step.items()] for step in top]
            logprobs = {"content": [step[0] | {"top_logprobs": step} for step in listed]}
        told = {"prompt_token_ids": ids} if self.server.tells_ids else {}
        self._send({"choices": [{"logprobs": logprobs, **told}], "usage": {"prompt_tokens": len(ids)}})


@contextmanager
def serving(model, tokenizer, **settings):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        defaults = {"key": None, "delay": 0, "names": ["model"], "length": 1024, "tells_ids": True, "requests": []}
        vars(server).update(defaults | settings, model=model, tokenizer=tokenizer, busy=threading.Lock())
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
