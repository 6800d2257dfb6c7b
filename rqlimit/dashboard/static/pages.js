// The pages. Each has a `view` of the state, and may `load` a detail beside the status that all of them get.

import { get } from "./api.js";
import { jobControls, queueControls, retryControl } from "./controls.js";
import { h } from "./dom.js";
import { clock, count, relative } from "./format.js";
import * as panels from "./panels.js";
import { badge, card, facts, heading, href, link, table } from "./parts.js";

const NOTICES_SHOWN = 3;
const LIMITS_CHARTED = 12;
const loadJobs = (params) => get("jobs", params);

function overview(state) {
  const { status, history } = state;
  // The Failures tab has its own badge.
  const notices = status.attention.filter(({ check }) => check !== "failures").map(panels.notice);
  const more = notices.splice(NOTICES_SHOWN);
  const busiest = new Set(status.limits.toSorted((a, b) => b.backlog - a.backlog).slice(0, LIMITS_CHARTED));
  const { charted, listed } = Object.groupBy(status.limits, (each) =>
    busiest.has(each) ? "charted" : "listed",
  );
  return [
    notices,
    more.length > 0 && h("details", h("summary", `${more.length} more`), h("div.stack", more)),
    panels.flowCards(history),
    charted &&
      h(
        "div.cards",
        charted.map((each) => panels.limitCard(state, each)),
      ),
    panels.queuesTable(status.queues),
    listed && panels.limitsTable(listed, status.at),
    panels.workersTable(status),
  ];
}

function queue(state) {
  const { status, history, detail, params } = state;
  const found = panels.named(status.queues, params.queue);
  const inUse = new Set(detail.jobs.flatMap((each) => each.limits.map((cost) => cost.limit)));
  const keyed = status.limits.filter((each) => inUse.has(each.name) && each.is_keyed);
  return [
    heading(
      "Queue",
      params.queue,
      found?.paused && badge("paused", "bad"),
      found && h("div.actions", queueControls(found)),
    ),
    found?.workers === 0 && h("p.notice.bad", "No live worker serves this queue."),
    panels.flowCards(history, params.queue),
    keyed.length > 0 && panels.keysTable(state, keyed),
    panels.tasksTable(status.tasks.filter((task) => task.queue === params.queue)),
    panels.jobsCard(state, "queue"),
  ];
}

function limit(state) {
  const found = panels.named(state.status.limits, state.params.limit);
  return [
    heading("Limit", state.params.limit),
    found && h("div.tall", panels.limitCard(state, found)),
    found?.is_keyed && panels.keysTable(state, [found]),
    panels.jobsCard(state, "limit"),
  ];
}

function key(state) {
  const { status, params } = state;
  const found = panels.named(status.limits, params.limit);
  const part = panels.keyOf(found, params.key);
  const within = params.queue && [" in queue ", link(params.queue, "queue", { queue: params.queue })];
  return [
    heading(["Key of ", link(params.limit, "limit", { limit: params.limit }), within], params.key),
    part
      ? h("div.tall", panels.limitCard(state, found, part))
      : h("p.notice", "This is not among the limit's most backed-up keys, so it has no chart."),
    panels.jobsCard(state, "key"),
  ];
}

function jobs(state) {
  function open(event) {
    event.preventDefault();
    location.hash = href("job", { id: event.target.job.value.trim() });
  }
  const search = h("input", {
    name: "job",
    required: true,
    placeholder: "Open a job by its id",
    "aria-label": "Job id",
  });
  const filters = ["queue", "task", "error"].filter((name) => state.params[name]);
  return [
    h(
      "div.row",
      h("h1", "Jobs"),
      filters.map((name) => badge(`${name}: ${state.params[name]}`, "accent")),
      h("form.actions", { onsubmit: open }, search),
    ),
    panels.jobsCard(state, "jobs"),
  ];
}

function job({ status, detail: info }) {
  const { why } = info;
  const time = (moment) => moment && `${clock(moment)} (${relative(moment, status.at)})`;
  const value = (text) => text && h("pre", { tabindex: 0 }, text);
  const reason = ({ message, holders, limit, key }) => [
    h("p", message, " ", limit && link("Show the others", key === null ? "limit" : "key", { limit, key })),
    holders.length > 0 && h("details", h("summary", "Who holds it"), panels.jobsTable(holders, status.at)),
  ];
  const error = ({ attempt, type_name, message, traceback }, index) =>
    h(
      "details",
      { open: index === 0, "data-key": attempt },
      h("summary", `Attempt ${attempt}: ${type_name}: ${message}`),
      value(traceback),
    );
  return [
    heading("Job", info.id, badge(info.status, info.status), h("div.actions", jobControls(info))),
    card(
      "Why",
      null,
      why.reasons.map(reason),
      why.ahead > 0 && h("p", `Jobs ahead of it in line: ${count(why.ahead)}.`),
      why.estimated_start && h("p", `It should start at about ${time(why.estimated_start)}.`),
      why.command && h("p", h("code", why.command)),
    ),
    card(
      "Details",
      null,
      facts({
        Task: info.task,
        Queue: link(info.queue, "queue", { queue: info.queue }),
        Limits: info.limits.length
          ? info.limits.map((cost) => h("p", panels.limitLink(cost), ` costs ${count(cost.cost)}`))
          : null,
        Attempt: info.attempt,
        Priority: info.priority,
        Group: info.group,
        Due: time(info.run_at),
        Ended: time(info.finished_at),
        Arguments: value(info.args),
        Keywords: value(info.kwargs),
        Result: value(info.result),
      }),
    ),
    info.errors.length > 0 && card("Errors", null, info.errors.toReversed().map(error)),
  ];
}

function failures({ status, detail: groups }) {
  const filter = ({ queue, task, error_type }) => ({ status: "failed", queue, task, error: error_type });
  const columns = {
    Error: (group) => link(group.error_type, "jobs", filter(group)),
    "#Jobs": (group) => count(group.count) + (group.is_partial ? "+" : ""),
    Task: ({ task }) => task,
    Queue: ({ queue }) => queue,
    "Latest message": ({ latest }) => link(latest.error_message || "(none)", "job", { id: latest.id }),
    "#When": ({ latest }) => relative(latest.at, status.at),
    "#Change": retryControl,
  };
  return [h("h1", "Failures"), card("By error", null, table(groups, filter, columns, "No job has failed."))];
}

export const PAGES = {
  overview: { view: overview },
  queue: { view: queue, load: loadJobs },
  limit: { view: limit, load: loadJobs },
  key: { view: key, load: loadJobs },
  jobs: { view: jobs, load: loadJobs },
  job: { view: job, load: ({ id }) => get("job", { id }) },
  failures: { view: failures, load: () => get("failures") },
};
