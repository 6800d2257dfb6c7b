"""Send a file of prompts to an LLM API, at its full quota and never over it.

    rqlimit worker --concurrency 50
    python -m workers.llm_batch prompts.jsonl > answers.jsonl

Each line is {"tenant": ..., "prompt": ...}. The API is any that speaks OpenAI's chat completions. Workers read
LLM_URL, LLM_MODEL and LLM_API_KEY. If the driver is interrupted, run it again: no prompt is sent twice.
"""

import codecs
import hashlib
import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path

import msgspec

import rqlimit
from rqlimit import Concurrency, Rate, Retry, RetryAfter, current, task

MAX_ANSWER_TOKENS = 500

requests = Rate("llm-requests", 500, per="1m")
tokens = Rate("llm-tokens", 90_000, per="1m")
slots = Concurrency("llm-tenant-slots", 3)


def estimate(prompt: str) -> int:
    return len(prompt) // 4 + MAX_ANSWER_TOKENS


class Rejected(Exception):
    """The API will not take this request, however often it is sent."""


@task(
    limits=[requests, tokens.costing(estimate), slots.by("tenant")],
    retry=Retry(4, backoff="2s", on=OSError),
    timeout="3m",
)
def complete(tenant: str, prompt: str) -> dict[str, str]:
    body = {
        "model": os.environ["LLM_MODEL"],
        "max_tokens": MAX_ANSWER_TOKENS,
        "messages": [{"role": "user", "content": prompt}],
    }
    headers = {
        "Content-Type": "application/json",
        "Authorization": f"Bearer {os.environ.get('LLM_API_KEY', '')}",
    }
    request = urllib.request.Request(os.environ["LLM_URL"], json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            if error.code == 429:
                raise RetryAfter(error.headers["retry-after"]) from None
            if error.code < 500:
                raise Rejected(f"{error.code}: {error.read(500).decode(errors='replace')}") from None
        raise
    # Leave this out for an API that counts max_tokens against the quota, whatever was used.
    current().settle(tokens, reply["usage"]["total_tokens"])
    return {"tenant": tenant, "prompt": prompt, "answer": reply["choices"][0]["message"]["content"]}


class Row(msgspec.Struct):
    tenant: str | int
    prompt: str


def read_calls(path: Path) -> list[rqlimit.Call[dict[str, str]]]:
    """All of the file is checked before anything is sent."""
    calls = []
    for number, line in enumerate(path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        try:
            if line.strip():
                row = msgspec.json.decode(line, type=Row)
                calls.append(complete.prepare(str(row.tenant), row.prompt))
        except ValueError as error:
            sys.exit(f'{path}, line {number}: {error}. Write {{"tenant": ..., "prompt": "..."}}, in UTF-8.')
    return calls


def main(path: Path) -> None:
    calls = read_calls(path)
    batch = f"llm-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"

    def write(job: rqlimit.Job[dict[str, str]]) -> None:
        print(json.dumps(job.result()), flush=True)

    # On a second run the group replays the answers that it has, and each call finds its earlier job.
    with rqlimit.group(id=batch, on_resolved=write, progress=True) as group:
        group.enqueue_many(calls)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
