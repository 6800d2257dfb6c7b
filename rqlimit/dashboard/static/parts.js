// Pieces that several pages use.

import { query } from "./api.js";
import { h } from "./dom.js";

export const href = (page, params = {}) => `#${page}?${query(params)}`.replace(/\?$/, "");
export const link = (text, page, params) => h("a", { href: href(page, params), title: text }, text);
export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const figure = (value, ...notes) => h("p.figure", value, " ", h("small", notes));

export const card = (title, aside, ...content) =>
  h("section.card", h("div.row", h("h2", title), h("div.actions", aside)), content);

export const heading = (kind, title, ...aside) =>
  h("div", h("p.soft", kind), h("div.row", h("h1", title), aside));

export const facts = (entries) =>
  h(
    "dl.facts",
    Object.entries(entries).map(([name, value]) => value != null && [h("dt", name), h("dd", value)]),
  );

/** `columns` maps each title to a function of a row. A title that starts with # is over numbers. */
export function table(rows, keyOf, columns, whenEmpty) {
  if (!rows.length) return h("p.empty", whenEmpty);
  const cells = (tag, content) =>
    Object.entries(columns).map(([title, value]) =>
      h(title.startsWith("#") ? `${tag}.number` : tag, content(title.replace("#", ""), value)),
    );
  const row = (item) =>
    h(
      "tr",
      { "data-key": JSON.stringify(keyOf(item)) },
      cells("td", (_, value) => value(item)),
    );
  return h(
    "div.scroll",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          cells("th", (title) => title),
        ),
      ),
      h("tbody", rows.map(row)),
    ),
  );
}
