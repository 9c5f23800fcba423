// Builds elements. Whatever is not a node becomes text: nothing here or elsewhere parses markup.

/** @typedef {Node | string | number | null | undefined | false} Leaf */
/** @typedef {Leaf | Array<Leaf | Leaf[]>} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes A function is a listener, under its event's name.
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name, value);
    } else if (value !== false && value !== null && value !== undefined) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  element.append(...nodes(children));
  return element;
}

/** @param {Child[]} children */
export function nodes(children) {
  const present = children.flat(2).filter((child) => child !== false && child !== null && child !== undefined);
  return present.map((child) => (child instanceof Node ? child : String(child)));
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @type {(name: string, ...children: Child[]) => HTMLDivElement} */
export const div = (name, ...children) => h("div", { class: name }, ...children);

/** @type {(name: string, ...children: Child[]) => HTMLSpanElement} */
export const span = (name, ...children) => h("span", { class: name }, ...children);

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const card = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), ...children);

/** @type {(items: Leaf[], separator?: string) => Leaf[]} */
export const joined = (items, separator = ", ") =>
  nodes(items).flatMap((item, at) => (at ? [separator, item] : [item]));

/** @type {(titles: string[], rows: Child[][]) => HTMLElement} */
export function table(titles, rows) {
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      titles.map((title) => h("th", { scope: "col" }, title)),
    ),
  );
  const body = h(
    "tbody",
    {},
    rows.map((cells) =>
      h(
        "tr",
        {},
        cells.map((cell, at) => h("td", { "data-title": titles[at] }, cell)),
      ),
    ),
  );
  return div("scroll", h("table", {}, head, body));
}

/** @type {(label: string, attributes: Attributes) => HTMLElement} */
export function field(label, attributes) {
  return h("label", { class: "field" }, label, h("input", { autocomplete: "off", spellcheck: "false", ...attributes }));
}

/** @type {(name: string, submit: (data: FormData) => unknown, ...children: Child[]) => HTMLFormElement} */
export function form(name, submit, ...children) {
  const element = h("form", { class: name }, ...children);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(new FormData(element));
  });
  return element;
}

/**
 * Asks before a change. The focus starts on the button that does nothing.
 * @type {(title: string, verb: string, ...children: Child[]) => Promise<boolean>}
 */
export function confirmed(title, verb, ...children) {
  const buttons = h(
    "form",
    { method: "dialog", class: "row" },
    span("grow"),
    h("button", { value: "", autofocus: true }, "Cancel"),
    h("button", { value: "yes", class: "danger" }, verb),
  );
  const dialog = h(
    "dialog",
    { "aria-labelledby": "question" },
    div("stack", h("h2", { id: "question" }, title), ...children, buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}
