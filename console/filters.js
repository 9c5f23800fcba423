// The selection in a view's address, and the form that edits it.

import { div, field, form, h } from "./dom.js";
import { go } from "./visit.js";
import { zoned } from "./words.js";

/** @typedef {import("./visit.js").Visit} Visit */

export const FILTERS = [
  "table",
  "column",
  "op",
  "where",
  "user",
  "app",
  "xid",
  "label",
  "origin",
  "migration",
  "from_lsn",
  "to_lsn",
];
export const SELECTION = ["since", "until", ...FILTERS];
const TYPED = "walback.conditions";

/** @returns {string[]} */
const typedHere = () => JSON.parse(sessionStorage.getItem(TYPED) ?? "[]");

/** @type {(conditions: string[]) => void} */
export function trust(conditions) {
  sessionStorage.setItem(TYPED, JSON.stringify([...new Set([...typedHere(), ...conditions])].slice(-100)));
}

/**
 * A condition runs as SQL in the database, so one that came in someone's link waits to be read. A group of `except`
 * can hold one too.
 * @type {(visit: Visit) => string[]}
 */
export function untrusted({ query }) {
  const groups = query.getAll("except").filter((group) => /where|['"\\]/i.test(group));
  return [...query.getAll("where"), ...groups].filter((sql) => sql && !typedHere().includes(sql));
}

/**
 * `times` names the two parameters that bound the view.
 * @type {(visit: Visit, times: [string, string]) => HTMLElement}
 */
export function filters(visit, times) {
  /** @type {(label: string, name: string, placeholder: string) => HTMLElement[]} */
  const text = (label, name, placeholder) =>
    (visit.pick([name])[name] ?? [""]).map((value, at) =>
      field(label, { name, placeholder, value, id: `filter-${name}-${at}` }),
    );
  const chosen = visit.query.getAll("op").join(",");
  const options = [...new Set(["", "insert", "update", "delete", "truncate", "ddl", chosen])];
  const submit = (/** @type {FormData} */ data) => {
    const typed = (/** @type {string} */ name) => data.getAll(name).map((value) => String(value).trim());
    const changes = Object.fromEntries(
      [...data.keys()].map((name) => [name, times.includes(name) ? typed(name).map(zoned) : typed(name)]),
    );
    trust(typed("where"));
    go(visit.link(changes));
  };
  const rarer = FILTERS.slice(6).filter((name) => visit.query.get(name));
  return form(
    "fields",
    submit,
    text("From", times[0], "the start"),
    text("To", times[1], "now"),
    text("Table", "table", "any"),
    text("Column", "column", "any"),
    h(
      "label",
      { class: "field" },
      "Operation",
      h(
        "select",
        { name: "op", id: "filter-op" },
        options.map((op) => h("option", { value: op, selected: op === chosen }, op || "any")),
      ),
    ),
    div("list", text("Condition; may use old. and new.", "where", "new.price < old.price")),
    text("Role", "user", "any"),
    text("Application", "app", "any"),
    rarer.map((name) => text(name, name, "")),
    h("button", { id: "filter" }, "Filter"),
    visit.query.toString()
      ? h("a", { class: "button", href: visit.view === "timeline" ? "#/" : `#/${visit.view}` }, "Reset")
      : null,
  );
}
