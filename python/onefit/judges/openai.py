"""A judge behind an OpenAI-compatible chat endpoint."""

import os
import time
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onefit.errors import OnefitError, blame
from onefit.judges.base import NO_VERDICT, BasePairwiseJudge

if TYPE_CHECKING:
    import httpx

_QUESTION = """\
Which of two responses serves the request better?

<request>
{prompt}
</request>

<response number="0">
{response0}
</response>

<response number="1">
{response1}
</response>

Answer with one character, 0 or 1."""
_PAUSES = (0.5, 2, 8)  # Seconds before each further try, when the server is busy.
_AT_ONCE = 16


class OpenAIPairwiseJudge(BasePairwiseJudge):
    """`system_prompt` is the whole question, with the fields {prompt}, {response0} and {response1}."""

    def __init__(
        self,
        model: str = "gpt-4-turbo-preview",
        system_prompt: str | None = None,
        max_requests: int | None = 1000,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self.model = model
        self.system_prompt = system_prompt or _QUESTION
        self.max_requests = max_requests
        self.num_requests = 0
        base_url = base_url or os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
        self._url = f"{base_url.rstrip('/')}/chat/completions"
        key = api_key or os.environ.get("OPENAI_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        with blame("system_prompt may have the fields prompt, response0 and response1", LookupError, ValueError):
            self.system_prompt.format(prompt="", response0="", response1="")

    def judge(
        self, prompts: Sequence[str], completions: Sequence[Sequence[str]], shuffle_order: bool = True
    ) -> list[int]:
        from concurrent.futures import ThreadPoolExecutor

        import httpx

        if self.max_requests is not None and self.num_requests + len(prompts) > self.max_requests:
            raise OnefitError(f"max_requests={self.max_requests} is used up. Raise it, or pass None.")
        self.num_requests += len(prompts)

        def choose(prompt: str, pair: Sequence[str]) -> int:
            # Models favour a position. Swapping by the text, not by chance, keeps a resumed run the same.
            swapped = shuffle_order and zlib.crc32(ascii((prompt, *pair)).encode()) % 2
            first, second = reversed(pair) if swapped else pair
            answer = self._ask(client, self.system_prompt.format(prompt=prompt, response0=first, response1=second))
            return int(answer) ^ swapped if answer in ("0", "1") else NO_VERDICT

        with httpx.Client(headers=self._headers, timeout=120) as client, ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(choose, prompts, completions))

    def _ask(self, client: "httpx.Client", question: str) -> str:
        import httpx

        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": question}],
            "max_tokens": 1,
            "temperature": 0,
        }
        with blame(self._url, httpx.HTTPError, ValueError, LookupError, TypeError):
            response = client.post(self._url, json=body)
            for pause in _PAUSES:
                if response.status_code == httpx.codes.TOO_MANY_REQUESTS or response.is_server_error:
                    time.sleep(pause)
                    response = client.post(self._url, json=body)
            if not response.is_success:
                raise OnefitError(f"status {response.status_code}: {response.text[:500]}")
            return str(response.json()["choices"][0]["message"]["content"]).strip()
