// Time charts. The SVG stretches to its box, so labels are HTML beside it.

import { h, redraw } from "./dom.js";
import { clock, compact, count, duration } from "./format.js";

const SIDE = 1000;
const SHORTEST_SPAN_MS = 30_000;
const LONGEST_STEP_MS = 10_000; // Samples further apart are not joined: nobody saw what lay between.

let pointer = null;

/**
 * `samples` each have a `time`. Each of `series` has a `name`, a `tone`, and a `value(sample)`.
 * The tone "bound" is a dashed line with no area.
 */
export function chart(label, samples, series) {
  const end = samples.at(-1)?.time ?? 0;
  const span = Math.max(SHORTEST_SPAN_MS, end - (samples[0]?.time ?? end));
  const top = ceiling(Math.max(0, ...series.flatMap(({ value }) => samples.map((each) => value(each) ?? 0))));
  const x = ({ time }) => Math.round(SIDE * (1 - (end - time) / span));
  const y = (value) => Math.round(SIDE * (1 - value / top));

  const distance = (sample) => Math.abs(x(sample) - pointer.x);
  const pointed = pointer?.label === label && samples.toSorted((a, b) => distance(a) - distance(b))[0];
  const shown = pointed || samples.at(-1);
  const readings = series.map(({ name, value }) => [name, count(shown && value(shown))]);

  function point(event) {
    const box = event.currentTarget.getBoundingClientRect();
    pointer = event.type === "pointerleave" ? null : { label, x: (SIDE * (event.x - box.x)) / box.width };
    redraw();
  }

  const paths = ({ tone, value }) =>
    stretches(samples, value).map((stretch) => {
      const line = `M${stretch.map((sample) => `${x(sample)},${y(value(sample))}`).join("L")}`;
      return [
        tone !== "bound" && h(`path.area.${tone}`, { d: `${line}V${SIDE}H${x(stretch[0])}Z` }),
        h(`path.line.${tone}`, { d: `${line}h0` }),
      ];
    });

  return h(
    "figure.chart",
    h(
      "div.scale",
      { "aria-hidden": "true" },
      [top, top / 2, 0].map((tick) => h("span", compact(tick))),
    ),
    h(
      "svg",
      {
        viewBox: `0 0 ${SIDE} ${SIDE}`,
        preserveAspectRatio: "none",
        role: "img",
        "aria-label": `${label}: ${readings.map((reading) => reading.join(" ")).join(", ")}`,
        onpointermove: point,
        onpointerleave: point,
      },
      [0, SIDE / 2, SIDE].map((level) => h("line.grid", { x2: SIDE, y1: level, y2: level })),
      series.map(paths),
      pointed ? h("line.cursor", { x1: x(pointed), x2: x(pointed), y2: SIDE }) : null,
    ),
    h(
      "figcaption",
      series.map(({ name, tone }, index) =>
        h("span.legend", h(`i.${tone}`), name, pointed ? h("b", readings[index][1]) : null),
      ),
      h("span.span", pointed ? clock(pointed.time) : `last ${duration(span / 1000)}`),
    ),
  );
}

export function meter(used, size) {
  const share = size ? Math.min(1, used / size) : 0;
  return h("svg.meter", { "aria-hidden": "true" }, h("rect", { width: `${100 * share}%`, height: "100%" }));
}

/** A round number a little above `value`, whose half is round too. */
function ceiling(value) {
  const least = Math.max(2, value * 1.08);
  const power = 10 ** Math.floor(Math.log10(least));
  const steps = power === 1 ? [2, 4, 6, 8, 10] : [1.2, 1.6, 2, 3, 4, 5, 6, 8, 10];
  return power * steps.find((step) => step * power >= least);
}

function stretches(samples, value) {
  const found = [];
  for (const sample of samples.filter((each) => value(each) != null)) {
    const last = found.at(-1);
    if (last && sample.time - last.at(-1).time <= LONGEST_STEP_MS) last.push(sample);
    else found.push([sample]);
  }
  return found;
}
