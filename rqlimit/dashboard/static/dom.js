// Building and updating the page. Nothing here parses markup, so users' text can only ever be text.

const SVG_TAGS = new Set(["svg", "path", "line", "rect"]);
const HANDLERS = ["onclick", "onsubmit", "onpointermove", "onpointerleave"];

/** `h("a.button.primary", { href }, "text", node, [more])`. Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

/** Give `parent` these children, changing only what differs, so that focus and selection survive. */
export function render(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, h("div", children));
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true }); // Its row has moved.
}

// A node with a data-key is never reused for another key: a focused Retry must not come to mean another row.
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchChildren(parent, model) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = [...model.childNodes].map((wanted) => {
    const present = spare.get(identity(wanted))?.shift();
    return present ? patch(present, wanted) : wanted;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function patch(present, wanted) {
  if (present.nodeType === Node.TEXT_NODE) {
    if (present.data !== wanted.data) present.data = wanted.data;
    return present;
  }
  for (const name of present.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") present.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (present.getAttribute(name) !== value) present.setAttribute(name, value);
  }
  for (const name of HANDLERS) present[name] = wanted[name];
  patchChildren(present, wanted);
  return present;
}

export const redraw = () => dispatchEvent(new Event("redraw"));
