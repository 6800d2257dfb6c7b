// The buttons that change things, and their dialogs.

import { post } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";

const TOAST_MS = 6000;
const [dialog, toast] = ["dialog", "toast"].map((id) => document.getElementById(id));
let toastTimer;

export function queueControls({ name, paused, concurrency }) {
  const subject = `queue ${name}`;
  const send = (verb, more) => change({ action: "queue", name, verb, ...more }, () => done(verb, subject));
  const resize = () =>
    ask(
      `Resize ${subject}`,
      "Resize",
      ({ size }) => send("set", { concurrency: size ? Number(size) : null }),
      [
        field("Jobs at once, over all workers", "size", { type: "number", min: 1, value: concurrency }),
        h("p.soft", "Leave it empty for no limit."),
      ],
    );
  const pause = () =>
    ask(`Pause ${subject}`, "Pause", () => send("pause"), h("p", "No more jobs start. Running jobs go on."));
  return [
    paused ? button("Resume", subject, () => send("resume")) : button("Pause", subject, pause),
    button("Resize", subject, resize),
  ];
}

/** For a whole limit, or for one of its `keys`. */
export function limitControls(limit, part = limit) {
  if (part.is_shortened) return null; // Only its start is known here, and that would name another key.
  const { name } = limit;
  const describe = (key) => (key == null ? name : `key ${key} of ${name}`);
  const subject = describe(part.key);
  const keyField = part === limit && limit.is_keyed && field("Key", "key", { placeholder: "every key" });

  function send(verb, { key: typed, ...more } = {}) {
    const key = part.key ?? (typed?.trim() || null);
    return change({ action: "limit", name, verb, key, ...more }, () => done(verb, describe(key)));
  }
  const submitSize = ({ key, size }) =>
    size ? send("set", { key, size: Number(size) }) : send("reset", { key });
  const resize = () =>
    ask(`Resize ${subject}`, "Resize", submitSize, [
      field("Size", "size", { type: "number", min: 0, value: part.size }),
      keyField,
      h(
        "p.soft",
        `The code declares ${count(limit.declared_size)}. Leave the size empty to remove an override.`,
      ),
    ]);
  const pause = () =>
    ask(
      `Pause ${subject}`,
      "Pause",
      ({ key, time }) => send("pause", { key, duration: time.trim() || null }),
      [field("For how long", "time", { placeholder: "30s, 5m, 1h; or until resumed" }), keyField],
    );
  return [
    part.paused ? button("Resume", subject, () => send("resume")) : button("Pause", subject, pause),
    button("Resize", subject, resize),
  ];
}

export function jobControls({ id, status }) {
  const subject = `job ${id}`;
  const send = (verb) =>
    change({ action: "job", id, verb }, (applied) =>
      applied ? done(verb, subject) : "The job had moved on.",
    );
  const cancel = () =>
    ask(`Cancel ${subject}`, "Cancel the job", () => send("cancel"), h("p", "This cannot be undone."));
  if (status === "failed") return button("Retry", subject, () => send("retry"));
  return status !== "succeeded" && status !== "cancelled" && button("Cancel", subject, cancel);
}

export function retryControl({ queue, task, error_type: error, count: size, is_partial }) {
  const jobs = `${is_partial ? "at least " : ""}${plural(size, "job")}`;
  const send = () => change({ action: "retry", queue, task, error }, (n) => done("retry", plural(n, "job")));
  const explanation = h("p", `Every job of ${task} in queue ${queue} that failed with ${error} runs again.`);
  return button("Retry", `${error} in ${task}`, () => ask(`Retry ${jobs}`, "Retry", send, explanation));
}

const PAST = {
  set: "Resized",
  reset: "Reset",
  pause: "Paused",
  resume: "Resumed",
  retry: "Retried",
  cancel: "Cancelled",
};
const done = (verb, subject) => `${PAST[verb]} ${subject}.`;
const field = (label, name, attributes) =>
  h("label", label, h("input", { name, autocomplete: "off", ...attributes }));

function button(label, subject, act) {
  const onclick = () => act()?.catch((error) => announce(error.message));
  return h("button", { onclick, "aria-label": `${label} ${subject}` }, label);
}

async function change(body, describe) {
  announce(describe((await post("change", body)).result));
  dispatchEvent(new Event("changed"));
}

function announce(message) {
  toast.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_MS);
}

/** The dialog stays open, with the reason, if `submit(fields)` fails. */
function ask(title, verb, submit, content) {
  const problem = h("p", { role: "alert" });
  let isSending = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      if (problem.isConnected) dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
    isSending = false;
  }
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Back");
  const buttons = h("div.actions", back, h("button.primary", verb));
  dialog.replaceChildren(
    h("form.stack", { onsubmit }, h("h2", { id: "dialog-title" }, title), content, problem, buttons),
  );
  dialog.showModal();
  dialog.querySelector("input")?.select();
}
