"""Merges a paged listing's items into one catalogue: `python -m workers.catalogue URL` prints it as JSON.

Each page is {"items": [URL, ...], "next": URL or null}. Items are fetched while later pages are still being
listed, and the first error stops everything.
"""

import json
from typing import Any
from urllib.parse import urljoin

import click

import rqlimit
from rqlimit import Rate, Retry, current, task
from workers._http import get, host_of

pace = Rate("catalogue-requests", 50, per="1s")


def get_json(url: str) -> Any:
    reply = get(url, pace)
    if reply.status != 200:
        raise ValueError(f"{url} answered {reply.status}")
    return json.loads(reply.text)


def on_same_host(base: str, link: str) -> str:
    if host_of(url := urljoin(base, link)) != host_of(base):
        raise ValueError(f"{base} links to another host: {url}")
    return url


@task(limits=[pace.by(host_of)], retry=Retry(2, on=OSError), unique=True)
def fetch_item(url: str) -> dict[str, Any]:
    return {url: get_json(url)}


@task(limits=[pace.by(host_of)], retry=Retry(2, on=OSError), unique=True)
def list_page(url: str) -> None:
    page, group = get_json(url), current().group
    group.enqueue_many(fetch_item.prepare(on_same_host(url, link)) for link in page["items"])
    if page.get("next"):
        group.enqueue(list_page, on_same_host(url, page["next"]))


@click.command(help=__doc__)
@click.argument("url")
def main(url: str) -> None:
    if not host_of(url):
        raise click.UsageError("The URL must start with http:// or https://.")
    catalogue: dict[str, Any] = {}
    try:
        with rqlimit.group(
            concurrency=8, on_error="cancel", on_resolved=lambda job: catalogue.update(job.result() or {})
        ) as group:
            group.enqueue(list_page, url)
    except rqlimit.GroupFailed as failure:
        raise click.ClickException(str(failure.exceptions[0])) from None
    print(json.dumps(catalogue, indent=2, sort_keys=True))


if __name__ == "__main__":
    main()
