"""A running OpenAI-compatible server, asked only what is safe in production.

`prompt_logprobs` kills vllm-rbln's engine, and `echo` asks for the same. So only generated tokens are ever scored.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx

from ..errors import RblnQuantError, UsageError, some
from ..options.commands import API_KEY
from ..results import Answer, Settings, Speed, significant

NEW_TOKENS = 32
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")
_TOP = 5  # the most that OpenAI's completions give
# A model's generation config may set penalties, which the server then applies unless it is told otherwise.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "max_tokens": NEW_TOKENS, "ignore_eos": True}
_AS_IDS = {"return_tokens_as_token_ids": True, "return_token_ids": True}


def _token_id(token: str) -> int:
    label, number = token.split(":")
    if label != "token_id":
        raise ValueError(f"{token!r} is not a token id")
    return int(number)


def _answer(kind: Any, request: Settings, reply: Any) -> Answer:
    choice = reply["choices"][0]
    if kind == "chat":
        steps = choice["logprobs"]["content"]
        tokens = [step["token"] for step in steps]
        top = [{each["token"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]
    else:
        tokens, top = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    if not tokens or len(top) != len(tokens) or not all(top):
        raise ValueError("it has no log-probabilities")
    return Answer(
        kind=kind,
        request=request,
        prompt_tokens=int(reply["usage"]["prompt_tokens"]),
        prompt_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        tokens=list(map(_token_id, tokens)),
        top=[{str(_token_id(token)): float(value) for token, value in step.items()} for step in top],
    )


class Server:
    """Redirects are not followed, so the key and the prompts go only where they were sent."""

    def __init__(self, url: str, *, model: str | None, timeout: float) -> None:
        self.url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self._is_local = bool(_LOOPBACK.fullmatch(urlsplit(url).hostname or ""))  # then no proxy sees the key
        self._key = os.environ.get(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{API_KEY} has characters that no key has. Set it again.")
        with self._request("GET", "models") as response:
            served = {str(each["id"]): each.get("max_model_len") for each in self._json(response)["data"]}
        if model is None and len(served) == 1:
            (model,) = served
        if model is None or model not in served:
            raise RblnQuantError(f"{self.url} serves {some(served, 6) or 'no model'}. Name one with --model.")
        self.model = model
        self.max_length: int | None = served[model] if isinstance(served[model], int) else None

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    @staticmethod
    def _json(response: httpx.Response) -> Any:
        response.read()
        return response.json()

    def _refusal(self, response: httpx.Response) -> RblnQuantError:
        if response.status_code in (401, 403):
            cause = f"refuses the key in {API_KEY}" if self._key else "asks for an API key"
            return RblnQuantError(f"{self.url} {cause}. Set {API_KEY} to the server's key.")
        response.read()
        said = response.text.replace(self._key, "...") if self._key else response.text
        return RblnQuantError(
            f"{response.url} answered {response.status_code}: {' '.join(said.split())[:300]} "
            "Check --url, and the server's log."
        )

    @contextmanager
    def _request(self, method: str, path: str, body: Settings | None = None) -> Iterator[httpx.Response]:
        """Also explains whatever the caller cannot find in the reply."""
        url, headers = f"{self.url}/v1/{path}", {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            with httpx.stream(
                method, url, json=body, headers=headers, timeout=self._timeout, trust_env=not self._is_local
            ) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.TimeoutException:
            raise RblnQuantError(
                f"{url} did not answer within {self._timeout:g} s. Try when it is less busy, or raise --timeout."
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RblnQuantError(
                f"{url} cannot be reached ({error}). Check --url, and that the server has finished starting."
            ) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RblnQuantError(
                f"{url} does not answer as vLLM does ({type(error).__name__}). `verify` needs the OpenAI API with "
                "log-probabilities and return_tokens_as_token_ids. Check --url."
            ) from None

    def answer(self, kind: str, request: Settings) -> Answer:
        path, logprobs = "completions", dict[str, Any](logprobs=_TOP)
        if kind == "chat":
            path, logprobs = "chat/completions", {"logprobs": True, "top_logprobs": _TOP}
        if request.get("tools"):  # they are in the prompt, but the server needs no parser for calls
            logprobs["tool_choice"] = "none"
        with self._request(
            "POST", path, {"model": self.model, **_GREEDY, **request, **_AS_IDS, **logprobs}
        ) as response:
            return _answer(kind, request, self._json(response))

    def speed(self, prompt: str) -> Speed:
        body, start = {"model": self.model, "prompt": prompt, "stream": True, **_GREEDY}, time.perf_counter()
        with self._request("POST", "completions", body) as response:
            times = [time.perf_counter() - start for line in response.iter_lines() if '"choices"' in line]
            first, decoding = times[0], times[-1] - times[0]
        rate = significant((NEW_TOKENS - 1) / decoding) if decoding else None
        return Speed(time_to_first_token=significant(first), tokens_per_second=rate)
