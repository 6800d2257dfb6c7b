"""A polite crawler. With `rqlimit worker` running: `python -m workers.crawler URL...` prints each page's status."""

import contextlib
import functools
import string
from html.parser import HTMLParser
from urllib.parse import quote, urldefrag, urljoin, urlsplit
from urllib.robotparser import RobotFileParser

import click

import rqlimit
from rqlimit import Concurrency, Rate, Retry, current, task
from workers._http import AGENT, get, host_of

slots = Concurrency("crawler-slots", 2)
pace = Rate("crawler-requests", 10, per="1s")
POLITE = [slots.by(host_of), pace.by(host_of)]


class Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


@task(limits=POLITE, retry=Retry(2, on=OSError), result_ttl="1d")
def read_robots(url: str, redirects: int = 5) -> str:
    reply = get(url, pace)
    if reply.location and 300 <= reply.status < 400:
        target = urljoin(url, reply.location)
        if not redirects or host_of(target) != host_of(url):
            raise ValueError(f"{url} leads away to {target}. Start from there instead.")
        with pace.acquire(key=host_of(url)):
            return read_robots(target, redirects - 1)
    return reply.text.removeprefix("\ufeff") if reply.status == 200 else ""


@task(limits=POLITE, retry=Retry(2, on=OSError))
def crawl(url: str, sites: dict[str, str]) -> tuple[int, str]:
    """`sites` has the hosts to stay on, each with the id of the job that read its robots.txt."""
    reply = get(url, pace)
    links = Links(reply.text).found if reply.status == 200 and reply.media_type == "text/html" else []
    current().group.enqueue_many(visits(url, [*links, reply.location], sites))
    return reply.status, url


@functools.lru_cache(maxsize=100)
def rules_from(job_id: str) -> RobotFileParser:
    rules = RobotFileParser()
    rules.parse(rqlimit.app.job(job_id).result().splitlines())
    return rules


def visits(base: str, links: list[str], sites: dict[str, str]) -> list[rqlimit.Call[tuple[int, str]]]:
    calls = []
    for link in filter(None, links):
        with contextlib.suppress(ValueError):  # A link that is no URL.
            parts = urlsplit(urldefrag(urljoin(base, link.strip())).url)
            url = parts._replace(netloc=parts.netloc.lower(), path=parts.path or "/").geturl()
            url = quote(url, safe=string.punctuation)
            if host_of(url) in sites and rules_from(sites[host_of(url)]).can_fetch(AGENT, url):
                calls.append(crawl.using(unique=url).prepare(url, sites))
    return calls


@click.command(help=__doc__)
@click.argument("urls", nargs=-1, required=True)
def main(urls: tuple[str, ...]) -> None:
    if not all(map(host_of, urls)):
        raise click.UsageError("Each URL must start with http:// or https://.")
    robots = {host_of(url): urljoin(url, "/robots.txt") for url in urls}
    try:
        jobs = {host: read_robots.enqueue(url) for host, url in robots.items()}
        for job in jobs.values():
            job.result()
    except rqlimit.RqlimitError as error:
        raise click.ClickException(str(error)) from None
    with rqlimit.group(on_rejected=lambda error: click.echo(error.message, err=True)) as pages:
        pages.enqueue_many(visits("", list(urls), {host: job.id for host, job in jobs.items()}))
        for page in pages.as_completed():
            if page.status() == "succeeded":
                print(*page.result(), flush=True)
    raise SystemExit(1 if pages.counts().failed else 0)


if __name__ == "__main__":
    main()
