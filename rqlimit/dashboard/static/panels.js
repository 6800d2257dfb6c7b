// The charts and tables of the read model, which pages are made of.

import { chart, meter } from "./chart.js";
import { limitControls, queueControls } from "./controls.js";
import { h } from "./dom.js";
import { count, duration, plural, relative, sum } from "./format.js";
import { badge, card, figure, href, link, table } from "./parts.js";

const SMOOTHING_MS = 8000; // Workers report once a second, which a shorter window would show as ripples.

export const named = (rows, name) => rows?.find((row) => row.name === name);
export const keyOf = (limit, key) => limit?.keys.find((each) => each.key === key);

export function notice({ severity, message, remedy, command }) {
  const advice = command ? h("code", command) : h("span.soft", remedy);
  return h(severity === "error" ? "p.notice.bad" : "p.notice.warn", h("span", message), advice);
}

/** Throughput and backlog, of one queue or of all. */
export function flowCards(history, name) {
  const queuesOf = (sample) => sample.queues.filter((queue) => name === undefined || queue.name === name);
  const total = (field) => (sample) => sum(queuesOf(sample), field);
  const samples = history.map((sample) => {
    const totals = queuesOf(sample).map((queue) => queue.activity.totals);
    return { ...sample, succeeded: sum(totals, "succeeded"), failed: sum(totals, "failed") };
  });
  const rate = (field) => (sample) => {
    const earlier = samples.findLast((each) => each.time <= sample.time - SMOOTHING_MS);
    if (earlier) return Math.max(0, (1000 * (sample[field] - earlier[field])) / (sample.time - earlier.time));
    const recent = queuesOf(sample).map((queue) => queue.activity); // Until then, the last minute's average.
    return (
      (sum(recent, "per_second") * sum(recent, field)) /
      (sum(recent, "succeeded") + sum(recent, "failed") || 1)
    );
  };
  const now = samples.at(-1);
  return h(
    "div.cards",
    card(
      "Throughput",
      null,
      figure(count(rate("succeeded")(now) + rate("failed")(now)), "jobs a second"),
      chart("Throughput", samples, [
        { name: "succeeded", tone: "good", value: rate("succeeded") },
        { name: "failed", tone: "bad", value: rate("failed") },
      ]),
    ),
    card(
      "Backlog",
      null,
      figure(
        count(total("queued")(now)),
        `queued · ${count(total("running")(now))} running · ${count(total("scheduled")(now))} scheduled`,
      ),
      chart("Backlog", samples, [
        { name: "queued", tone: "warn", value: total("queued") },
        { name: "running", tone: "accent", value: total("running") },
      ]),
    ),
  );
}

/** A limit's use against its size: as a whole, or at the key `part`. */
export function limitCard({ history, status }, limit, part = limit) {
  const partIn = ({ limits }) =>
    part === limit ? named(limits, limit.name) : keyOf(named(limits, limit.name), part.key);
  const field = (name) => (sample) => partIn(sample)?.[name];
  const isKeyed = part === limit && history.some(field("is_keyed"));
  const isSum = isKeyed && !limit.period;
  const fullest = (sample) => {
    const keys = partIn(sample)?.keys ?? [];
    return keys.length ? Math.max(...keys.map((key) => key.used)) : null;
  };
  const series = [
    // Only a few keys are read. The total covers the times when there is none.
    isSum &&
      history.some((sample) => fullest(sample) === null) && {
        name: "all keys",
        tone: "soft",
        value: field("used"),
      },
    isKeyed
      ? { name: "top key", tone: "accent", value: fullest }
      : { name: "used", tone: "accent", value: field("used") },
    { name: "size", tone: "bound", value: field("size") },
  ];
  const size = limit.period ? `${count(part.size)} per ${duration(limit.period)}` : plural(part.size, "slot");
  const keys = isKeyed && part.backlog ? ` on ${plural(limit.backed_up_keys, "key")}` : "";
  return h(
    "section.card",
    { "data-key": limit.name },
    h(
      "div.row",
      h("h2", link(limit.name, "limit", { limit: limit.name })),
      h("div.actions", limitControls(limit, part)),
    ),
    figure(count(part.used), isSum ? `in use · ${size} a key` : `of ${size}${isKeyed ? " a key" : ""}`),
    h(
      "div.row",
      badge(`${count(part.backlog)} waiting${keys}`, part.backlog ? "warn" : ""),
      marks(part, status.at),
    ),
    chart(limit.name, history, series.filter(Boolean)),
  );
}

function marks({ paused, retry_at, override, size }, now) {
  return [
    paused && badge(paused.until ? `paused, resumes ${relative(paused.until, now)}` : "paused", "bad"),
    retry_at && badge(`backing off, resumes ${relative(retry_at, now)}`, "bad"),
    override != null && badge("resized", "accent"),
    size === null && badge("no size", "bad"),
  ];
}

export function limitsTable(limits, now) {
  const columns = {
    Limit: ({ name }) => link(name, "limit", { limit: name }),
    "#Waiting": ({ backlog }) => count(backlog),
    "#Used": ({ used }) => count(used),
    "#Size": ({ size }) => count(size),
    State: (limit) => marks(limit, now),
  };
  return card(
    "Other limits",
    null,
    table(limits, (limit) => limit.name, columns),
  );
}

export function keysTable({ status, params }, limits) {
  const rows = limits.flatMap((limit) => limit.keys.map((part) => ({ limit, part })));
  const columns = {
    Key: ({ limit, part }) => keyLink(limit.name, part.key, params.queue),
    Limit: ({ limit }) => limit.name,
    "#Waiting": ({ part }) => count(part.backlog),
    "#Used": ({ part }) => [`${count(part.used)} of ${count(part.size)}`, meter(part.used, part.size)],
    State: ({ part }) => marks(part, status.at),
    "#Change": ({ limit, part }) => h("div.actions", limitControls(limit, part)),
  };
  const content = table(
    rows,
    ({ limit, part }) => [limit.name, part.key],
    columns,
    "No key has jobs waiting.",
  );
  return card("Most backed-up keys", null, content);
}

const keyLink = (limit, key, queue) => link(key || '""', "key", { limit, key, queue });

export function limitLink({ limit, key }, queue) {
  return key === null
    ? link(limit, "limit", { limit })
    : link(`${limit}: ${key}`, "key", { limit, key, queue });
}

const ACTIVITY = {
  "#Jobs/s": ({ activity }) => count(activity.per_second),
  "#Wait p50 / p99": ({ activity }) => `${duration(activity.wait_p50)} / ${duration(activity.wait_p99)}`,
  "#Run p50 / p99": ({ activity }) => `${duration(activity.run_p50)} / ${duration(activity.run_p99)}`,
};

export function queuesTable(queues) {
  const columns = {
    Queue: ({ name, paused }) => [
      link(name, "queue", { queue: name }),
      " ",
      paused && badge("paused", "bad"),
    ],
    "#Queued": ({ queued }) => count(queued),
    "#Running": ({ running, concurrency }) =>
      count(running) + (concurrency ? ` of ${count(concurrency)}` : ""),
    "#Scheduled": ({ scheduled }) => count(scheduled),
    "#Failed": ({ name, failed }) =>
      failed ? link(count(failed), "jobs", { queue: name, status: "failed" }) : "0",
    "#Oldest": ({ oldest_wait }) => duration(oldest_wait),
    ...ACTIVITY,
    "#Workers": ({ workers }) => workers || badge("none", "bad"),
    "#Change": (queue) => h("div.actions", queueControls(queue)),
  };
  const whenEmpty = "Nothing is here yet. Enqueue a job, or start `rqlimit worker`.";
  return card(
    "Queues",
    null,
    table(queues, (queue) => queue.name, columns, whenEmpty),
  );
}

export function tasksTable(tasks) {
  const columns = {
    Task: ({ name, queue }) => link(name, "jobs", { queue, task: name }),
    "#Succeeded": ({ activity }) => count(activity.succeeded),
    "#Failed": ({ activity }) => count(activity.failed),
    "#Retried": ({ activity }) => count(activity.retried),
    ...ACTIVITY,
  };
  return card(
    "Tasks in the last minute",
    null,
    table(tasks, (task) => task.name, columns, "None has run."),
  );
}

export function workersTable({ workers, at }) {
  const columns = {
    Host: ({ host }) => host,
    "#Process": ({ pid }) => pid,
    Queues: ({ queues }) => queues.join(", "),
    "#Running": ({ running, concurrency }) => [`${running} of ${concurrency}`, meter(running, concurrency)],
    "#Started": ({ started_at }) => relative(started_at, at),
  };
  return card(
    "Workers",
    null,
    table(workers, (worker) => worker.id, columns, "No worker is alive."),
  );
}

export function jobsTable(jobs, now) {
  const columns = {
    Job: ({ id }) => h("span.mono", link(id, "job", { id })),
    Status: ({ status }) => badge(status, status),
    Task: ({ task }) => task,
    Queue: ({ queue }) => link(queue, "queue", { queue }),
    "Limits or error": ({ limits, queue, error_type, error_message }) =>
      error_type
        ? `${error_type}: ${error_message}`
        : limits
            .toSorted((a, b) => a.limit.localeCompare(b.limit))
            .map((cost, index) => [index > 0 && ", ", limitLink(cost, queue)]),
    "#Attempt": ({ attempt }) => attempt,
    "#When": ({ at }) => relative(at, now),
  };
  return table(jobs, (job) => job.id, columns, "No job matches.");
}

/** The page of jobs in `detail`, with links that stay on the page called `page`. */
export function jobsCard({ status, detail, params }, page) {
  const { jobs, offset, count: length, has_more, is_partial } = detail;
  const tab = (name) =>
    h(
      "a",
      {
        href: href(page, { ...params, status: name, offset: null }),
        "aria-current": params.status === name && "true",
      },
      name ?? "all",
    );
  const turn = (label, to) => h("a.button", { href: href(page, { ...params, offset: to }) }, label);
  return card(
    "Jobs",
    h("nav", { "aria-label": "Status" }, [undefined, "running", "queued", "scheduled", "failed"].map(tab)),
    (jobs.length > 0 || !is_partial) && jobsTable(jobs, status.at),
    is_partial &&
      h("p.notice.warn", "There are too many jobs to search them all here. `rqlimit job list` does."),
    (offset > 0 || has_more) &&
      h(
        "div.actions",
        offset > 0 && turn("Previous", Math.max(0, offset - length)),
        has_more && turn("Next", offset + length),
      ),
  );
}
