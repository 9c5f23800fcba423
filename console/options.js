// An undo's policies and options, which make a new plan.

import { div, field, form, h, span } from "./dom.js";
import { checkbox, given, listField, menu, typed, typedList } from "./forms.js";
import { attempt, preview, sentence } from "./parts.js";
import { group } from "./words.js";

/** @typedef {import("./documents").Plan} Plan */

const POLICIES = ["abort", "keep-later", "keep-row", "overwrite", "cascade"];
const MOST_QUIET_TABLES = 6;
const EXPRESSIONS = Object.entries({
  carry: ["Carry later writes into", "table.column=SQL over the row as it is now"],
  fill: ["Fill for later rows", "table.column=SQL"],
});
const NAMES = Object.entries({
  delta: ["Keep later differences in", "table.column"],
  merge: ["Merge by key or element", "table.column"],
  renumber: ["Renumber", "table"],
});
const SWITCHES = Object.entries({
  skip_irreversible: "Leave out what cannot be reversed",
  keep_version_row: "Keep the migration tool's version row",
  out_of_order: "Undo it although later migrations stay",
  from_peer: "Undo a peer's work here, and on no other node",
  columns_last: "Let restored columns come last",
  no_dependents: "Leave out the changes that depend on the selected ones",
  no_rules: "Do without the standing rules",
});

/**
 * The policy for all tables, and those of the tables that have their own.
 * @type {(request: Plan["request"]) => {general: string, own: Map<string, string>}}
 */
function policiesOf(request) {
  const own = new Map();
  let general = "abort";
  for (const entry of [request.on_conflict].flat()) {
    const at = entry.lastIndexOf("=");
    if (at < 0) general = entry;
    else own.set(entry.slice(0, at), entry.slice(at + 1));
  }
  return { general, own };
}

/** @type {(request: Plan["request"]) => string} */
export function policyText(request) {
  const { general, own } = policiesOf(request);
  const schema = request.on_schema_conflict ? [`${request.on_schema_conflict} for the schema`] : [];
  return [general, ...[...own].map(([table, policy]) => `${policy} for ${table}`), ...schema].join(", ");
}

/** @type {(plan: Plan) => HTMLElement} */
export function choices(plan) {
  const { request, policies } = plan;
  const { general, own } = policiesOf(request);
  const radios = policies.map(({ policy, effect }) =>
    h(
      "label",
      { class: "choice" },
      h("input", { type: "radio", name: "on_conflict", value: policy, checked: policy === general }),
      h("strong", {}, policy),
      span("", sentence(effect)),
    ),
  );
  // A table without a conflict may have one by the time that the plan runs.
  const named = [...plan.conflicts.groups, ...plan.tables.slice(0, MOST_QUIET_TABLES)].map((one) => one.table);
  const tables = [...new Set([...own.keys(), ...named])];
  const exceptions = div(
    "fields menus",
    radios.length === 0 && menu("Policy", "on_conflict", "abort", POLICIES.slice(1), general),
    tables.map((table, at) => menu(`Policy for ${table}`, `policy-${at}`, "the same", POLICIES, own.get(table))),
    menu("Policy for the schema", "on_schema_conflict", "the same", POLICIES, request.on_schema_conflict),
  );
  const lists = (/** @type {typeof NAMES} */ some) =>
    some.map(([name, [label, hint]]) => listField(label, name, hint, /** @type {string[]} */ (request[name])));
  /** @type {(label: string, name: string, attributes: import("./dom.js").Attributes) => HTMLElement} */
  const single = (label, name, attributes) =>
    field(label, { name, id: name, value: String(request[name] ?? ""), ...attributes });
  const hasMigrations = ["migration", "deploy", "back_to"].some((name) => name in request.select);
  const options = div(
    "stack",
    exceptions,
    div("fields lists", lists(EXPRESSIONS)),
    div("fields lists", lists(NAMES), listField("Leave out", "except", "xid=8841", request.except.map(group))),
    div(
      "fields",
      single("Save later data in the schema", "save_later", { placeholder: "none" }),
      single("Commit every … rows", "batch_rows", { type: "number", min: 1 }),
      single("Hold locks at most", "max_lock_time", { placeholder: "5s" }),
    ),
    div(
      "row",
      hasMigrations &&
        checkbox("Take in the unclear transactions", "include_unclear", request.select.include_unclear === true),
      SWITCHES.map(([name, label]) => checkbox(label, name, request[name] === true)),
    ),
  );
  const again = h("button", { class: plan.error && !plan.remedy ? "primary" : "", id: "again" }, "Preview again");
  const read = (/** @type {FormData} */ data) => {
    const chosen = typed(data, "on_conflict") || (radios.length ? general : "abort");
    const each = tables.flatMap((table, at) => typedList(data, `policy-${at}`).map((policy) => `${table}=${policy}`));
    return given({
      ...request,
      ...Object.fromEntries([...EXPRESSIONS, ...NAMES].map(([name]) => [name, typedList(data, name)])),
      ...Object.fromEntries(SWITCHES.map(([name]) => [name, data.has(name)])),
      select: given({ ...request.select, include_unclear: data.has("include_unclear") }),
      except: typedList(data, "except"),
      on_conflict: each.length ? [chosen, ...each] : chosen,
      on_schema_conflict: typed(data, "on_schema_conflict"),
      save_later: typed(data, "save_later"),
      batch_rows: Number(data.get("batch_rows")) || null,
      max_lock_time: typed(data, "max_lock_time"),
    });
  };
  // What is in force must not be out of sight, nor what settles a migration's conflicts.
  const isInUse = Object.keys(given(request)).some((name) => !["kind", "select", "on_conflict"].includes(name));
  const open = isInUse || own.size > 0 || plan.schema.conflicts.length > 0;
  return form(
    "card",
    (data) => attempt(again, () => preview(read(data))),
    h("h2", { id: "policies" }, radios.length ? "What should win?" : "Options"),
    radios.length > 0 && h("fieldset", { "aria-labelledby": "policies" }, radios),
    radios.length ? h("details", { open }, h("summary", {}, "More options"), options) : options,
    div("row", again),
  );
}
