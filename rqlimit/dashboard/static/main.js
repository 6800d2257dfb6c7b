// Routing, polling, and the frame around each page. The route is the URL's fragment, such as #job?id=7.

import { get, hasToken, rememberToken } from "./api.js";
import { h, render } from "./dom.js";
import { compact, sum } from "./format.js";
import { PAGES } from "./pages.js";
import { badge, href } from "./parts.js";

const HISTORY_MS = 5 * 60_000;
const THEME = "rqlimit theme";
const TABS = { overview: "Overview", jobs: "Jobs", failures: "Failures" };

const [bar, view] = ["bar", "view"].map((id) => document.getElementById(id));
const state = { status: null, history: [], detail: null };
const errors = {};

function route() {
  const [, name, search] = location.hash.match(/^#?([^?]*)(.*)/);
  const known = Object.hasOwn(PAGES, name) ? name : "overview";
  return { name: known, page: PAGES[known], params: Object.fromEntries(new URLSearchParams(search)) };
}

/** Keep one part of the state fresh. Returns a function that fetches it now, and disregards older requests. */
function follow(part, intervalMs, load, accept) {
  let latest = 0;
  let timer;
  return async function poll() {
    clearTimeout(timer);
    const [number, began] = [++latest, performance.now()];
    const [{ value, reason }] = await Promise.allSettled([load(route())]);
    if (number !== latest) return;
    errors[part] = reason;
    if (!reason) accept(value);
    const rest = Math.max(intervalMs, 3 * (performance.now() - began)); // What is costly is asked for less often.
    if (!document.hidden && reason?.status !== 401) timer = setTimeout(poll, rest);
    draw();
  };
}

const polls = [
  follow("status", 1000, ({ params }) => get("status", { limit: params.limit }), remember),
  follow(
    "detail",
    2000,
    ({ page, params }) => page.load?.(params),
    (detail) => (state.detail = detail),
  ),
];
const refresh = () => polls.forEach((poll) => poll());

function remember(status) {
  const time = Date.parse(status.at);
  state.status = status;
  state.history = state.history.filter((sample) => sample.time > time - HISTORY_MS && sample.time < time);
  state.history.push({ time, queues: status.queues, limits: status.limits });
}

function draw() {
  const { name, page, params } = route();
  const { status, detail } = state;
  const error = errors.status ?? errors.detail;
  const isLoaded = status && (detail || !page.load);
  document.title = ["rqlimit", status?.namespace].filter(Boolean).join(" · ");
  render(bar, header(name));
  view.classList.toggle("stale", Boolean(error) && error.status !== 401);
  view.classList.toggle("read-only", Boolean(status?.read_only));
  if (error?.status === 401) return render(view, signIn());
  render(
    view,
    error && h("p.notice.bad", { role: "alert" }, error.message),
    isLoaded && h("div.stack", { "data-key": location.hash }, page.view({ ...state, params })),
  );
}

function header(current) {
  const { status } = state;
  const failed = sum(status?.queues ?? [], "failed");
  const tab = ([name, label]) =>
    h(
      "a",
      { href: href(name), "aria-current": name === current && "page" },
      label,
      name === "failures" && failed > 0 && [" ", badge(compact(failed), "bad")],
    );
  return [
    h(
      "a.brand",
      { href: href("overview") },
      h("img", { src: "static/icon.svg", alt: "", width: 24 }),
      "rqlimit",
    ),
    h("nav", { "aria-label": "Pages" }, Object.entries(TABS).map(tab)),
    h(
      "div.row",
      h("span.soft", status && `namespace ${status.namespace}`),
      status?.read_only && badge("read-only"),
      errors.status ? badge("not updating", "bad") : status && badge("live", "good"),
      h("button", { onclick: switchTheme }, isDark() ? "Light theme" : "Dark theme"),
    ),
  ];
}

function signIn() {
  function submit(event) {
    event.preventDefault();
    rememberToken(event.target.token.value.trim());
    refresh();
  }
  return h(
    "form.card.sign-in",
    { onsubmit: submit },
    h("h1", "Sign in"),
    h(
      "label",
      "Token",
      h("input", { name: "token", type: "password", required: true, pattern: " *[!-~]+ *" }),
    ),
    hasToken() && h("p.notice.bad", { role: "alert" }, "That token is wrong."),
    h("button.primary", "Sign in"),
  );
}

function isDark() {
  const chosen = localStorage.getItem(THEME);
  return chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

function switchTheme() {
  localStorage.setItem(THEME, (document.documentElement.dataset.theme = isDark() ? "light" : "dark"));
  draw();
}

addEventListener("hashchange", () => {
  state.detail = errors.detail = null;
  draw();
  view.focus({ preventScroll: true });
  refresh();
});
addEventListener("redraw", draw);
addEventListener("changed", refresh);
document.addEventListener("visibilitychange", refresh);
document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
draw();
refresh();
