"""A model behind an OpenAI-compatible endpoint: text in, text and log-probabilities out. This imports no torch."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from unstuck.errors import InputError, first_line, require

RETRIES = 6
"""Of a request, after a time-out, a lost connection, 429 or 5xx. Waits double from 0.5 s, or follow Retry-After."""
_OPENAI = "api.openai.com"
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too long|too many tokens", re.IGNORECASE)

Job = TypeVar("Job")
Result = TypeVar("Result")


class TooLongError(InputError):
    """The server says that the prompt does not fit the model's context."""


class Completion(NamedTuple):
    text: str
    finished: bool
    tokens: int


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


def checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    # The address goes into the run folder, and the messages here leave it out for the same reason.
    if not usable:
        raise InputError("the server's address is malformed; give one such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("the server's address may hold no login or query; put a key in UNSTUCK_API_KEY")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()


class Server:
    def __init__(self, url: str, name: str | None = None, *, concurrency: int = 16, timeout: float = 300) -> None:
        """`name` is the model's on that server; it may be left out where there is only one."""
        self.url, self.concurrency = checked_url(url), concurrency
        require("served", "openai")
        from openai import OpenAI

        self._key = _key_for(self.url)
        self._client = OpenAI(base_url=self.url, api_key=self._key or "none", timeout=timeout, max_retries=RETRIES)
        self.name = name or self._only_model()

    def each(self, call: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
        """At most `concurrency` at a time. The first failure drops those that have not begun."""
        threads = ThreadPoolExecutor(self.concurrency)
        failed: list[Exception] = []

        def run(job: Job) -> Result:
            if failed:
                raise failed[0]
            try:
                return call(job)
            except Exception as error:
                failed.append(error)
                raise

        try:
            return list(threads.map(run, jobs))
        finally:
            threads.shutdown(wait=bool(failed), cancel_futures=True)  # an interrupt waits for nothing

    def chat(self, messages: Sequence[Any], limit: int, temperature: float, seed: int) -> Completion:
        length: dict[str, Any] = {
            "max_completion_tokens" if urlsplit(self.url).hostname == _OPENAI else "max_tokens": limit
        }
        with self._explained():
            response = self._client.chat.completions.create(
                model=self.name, messages=messages, temperature=temperature, top_p=1, seed=seed % 2**31, **length
            )
            message, finished = response.choices[0].message, response.choices[0].finish_reason != "length"
            text = message.content or ""
            # Servers with a reasoning parser take the thought out of the text.
            if thought := getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None):
                text = text if "</think>" in text else f"<think>{thought}</think>\n{text}"
            return Completion(text, finished, (response.usage and response.usage.total_tokens) or 0)

    def log_probs(self, context: str, span: str) -> tuple[list[float], int]:
        """Of the tokens of `span` where it follows `context`, as plain text; and the tokens that this took."""
        with self._explained():
            request = {"model": self.name, "prompt": context + span, "echo": True, "logprobs": 1, "max_tokens": 1}
            response: Any = self._client.post("/completions", cast_to=object, body=request | {"temperature": 0})
            found, usage = response["choices"][0].get("logprobs") or {}, response.get("usage") or {}
            pairs = list(zip(found.get("tokens", ()), found.get("token_logprobs", ()), strict=True))
            # The last tokens are the server's own. Offsets are no guide: some count a start token's text.
            pairs = pairs[: len(pairs) - usage.get("completion_tokens", 1)]
        chosen: list[float] = []
        covered = 0
        while pairs and covered < len(span):
            token, log_prob = pairs.pop()
            covered += len(token)
            chosen.append(log_prob)
        if covered < len(span) or None in chosen:
            raise InputError("it returns no log-probabilities for a prompt")
        return chosen[::-1], usage.get("total_tokens", 0)

    def require_log_probs(self, purpose: str) -> None:
        try:
            self.log_probs("One, two,", " three, four, five")
        except InputError as error:
            cause = str(error).removeprefix(f"{self.url} ")
            raise InputError(
                f"{purpose} needs /completions with echo and logprobs, as vLLM has, and {self.url} lacks it ({cause}); "
                "use sample, one-pass, uniform or vote"
            ) from None

    def _only_model(self) -> str:
        try:
            with self._explained():
                names = [model.id for model in self._client.with_options(max_retries=2).models.list()]
        except ConnectionError as error:
            raise InputError(f"{error}; start it, or name its model with --served-model") from None
        if len(names) != 1:
            raise InputError(f"{self.url} lists {len(names)} models; name one with --served-model: {names[:8]}")
        return names[0]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A refusal is bad input. A server that is away or overloaded is an `OSError`, after which a run resumes."""
        from openai import APIConnectionError, APIError, APIStatusError

        try:
            yield
        except APIConnectionError as error:
            raise ConnectionError(f"the server at {self.url} does not answer ({first_line(error)})") from None
        except APIStatusError as error:
            said = " ".join(error.response.text.replace(self._key or "\0", "(the key)").split())
            said = f"status {error.status_code}: {said[:300]}"
            if error.status_code != 429 and _TOO_LONG.search(said):
                raise TooLongError(f"the prompt does not fit the served model's context: {said}") from None
            if error.status_code in (401, 403):
                raise InputError(f"{self.url} refused the key; set UNSTUCK_API_KEY") from None
            if error.status_code in (408, 429) or (error.status_code >= 500 and error.status_code != 501):
                raise ConnectionError(f"the server at {self.url} keeps failing ({said})") from None
            raise InputError(f"{self.url} refused the request: {said}") from None
        except (APIError, AttributeError, LookupError, TypeError, ValueError):
            raise InputError(f"{self.url} does not answer as an OpenAI-compatible server; most end in /v1") from None


def _key_for(url: str) -> str:
    """OPENAI_API_KEY is often set for good, so it goes only where it was meant to go, or stays on this machine."""
    meant = {_OPENAI, "localhost", "127.0.0.1", "::1", urlsplit(os.environ.get("OPENAI_BASE_URL", "")).hostname}
    fallback = os.environ.get("OPENAI_API_KEY", "") if urlsplit(url).hostname in meant else ""
    return (os.environ.get("UNSTUCK_API_KEY") or fallback).strip()
