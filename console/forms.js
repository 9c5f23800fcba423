// The controls of the forms that make a request, and the form for one that names a target.

import { div, field, form, h } from "./dom.js";
import { trust } from "./filters.js";
import { attempt, curl } from "./parts.js";
import { TARGET, address } from "./visit.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {import("./visit.js").Visit} Visit */
/** @typedef {Record<string, unknown>} Request */

/** A connection string that was typed into the wrong field. */
const CONNECTION = /^\s*(postgres(ql)?:|(host|port|dbname|password)\s*=)/i;

/**
 * Each view's last target. It may hold a password, so only this page's memory has it.
 * @type {Map<string, string>}
 */
export const targets = new Map();

/**
 * A request without what is unset.
 * @type {(request: Request) => Request}
 */
export function given(request) {
  const isSet = (/** @type {unknown} */ value) =>
    value instanceof Object ? Object.keys(value).length > 0 : value !== null && value !== false && value !== "";
  return Object.fromEntries(
    Object.entries(request).filter(([name, value]) => isSet(value) && `${name}=${value}` !== "set_aside=transaction"),
  );
}

/** @type {(data: FormData, name: string) => string[]} */
export const typedList = (data, name) =>
  data
    .getAll(name)
    .map((value) => String(value).trim())
    .filter(Boolean);

/** @type {(data: FormData, name: string) => string} */
export const typed = (data, name) => typedList(data, name)[0] ?? "";

/**
 * A field for each value, and always an empty one after them.
 * @type {(label: string, name: string, placeholder: string, values: string[]) => HTMLElement}
 */
export function listField(label, name, placeholder, values) {
  const list = div("list");
  const add = (/** @type {string} */ value) => {
    const at = list.children.length;
    const input = () => at === list.children.length - 1 && add("");
    list.append(field(label, { name, placeholder, value, id: `${name}-${at}`, input }));
  };
  [...values, ""].forEach(add);
  return list;
}

/**
 * `unset` is what choosing nothing is called.
 * @type {(label: string, name: string, unset: string, values: string[], chosen: unknown) => HTMLElement}
 */
export function menu(label, name, unset, values, chosen) {
  const options = ["", ...values].map((value) => h("option", { value, selected: value === chosen }, value || unset));
  return h("label", { class: "field" }, label, h("select", { name, id: name }, options));
}

/** @type {(label: string, name: string, checked: boolean) => HTMLElement} */
export const checkbox = (label, name, checked) =>
  h("label", {}, h("input", { type: "checkbox", name, id: name, checked }), ` ${label}`);

/**
 * A request's fields as a view's address. The target never goes there.
 * @type {(view: string, request: Request) => string}
 */
export function formAddress(view, request) {
  const kept = Object.entries(given(request)).filter(([name]) => name !== "target" && name !== "kind");
  return address(`#/${view}`, Object.fromEntries(kept.map(([name, value]) => [name, [value].flat().map(String)])));
}

/**
 * A form for a POST to `path`. `read` gives all of the request but its target, which neither the address nor the
 * curl command gets.
 * @param {Visit} visit
 * @param {object} how
 * @param {string} how.path
 * @param {string} how.label The target's.
 * @param {string} how.verb
 * @param {(data: FormData) => Request} how.read
 * @param {(request: Request) => Promise<void>} how.send
 * @param {Child[]} controls
 */
export function targetForm(visit, { path, label, verb, read, send }, ...controls) {
  const button = h("button", { class: "primary", id: "send" }, verb);
  const harmless = (/** @type {FormData} */ data) => {
    const rest = new FormData();
    data.forEach((value, name) => CONNECTION.test(String(value)) || rest.append(name, value));
    return given(read(rest));
  };
  const submit = (/** @type {FormData} */ data) =>
    attempt(button, () => {
      const target = typed(data, "target");
      targets.set(visit.view, target);
      trust(typedList(data, "except").filter((group) => !CONNECTION.test(group)));
      history.replaceState(null, "", formAddress(visit.view, harmless(data)));
      return send({ ...given(read(data)), target });
    });
  const target = field(label, {
    name: "target",
    id: "target",
    required: true,
    placeholder: "postgres://user@host/database, or a named target",
    value: targets.get(visit.view),
  });
  const element = form("card", submit, div("fields", target), ...controls, div("row", button));
  const mention = () => visit.mention("POST", path, { ...harmless(new FormData(element)), target: TARGET });
  mention();
  element.addEventListener("input", () => {
    visit.commands.pop();
    mention();
    document.getElementById("curl")?.replaceWith(curl(visit.commands));
  });
  return element;
}
