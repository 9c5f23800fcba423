// Builds the database of a past moment in an empty one.

import { card, confirmed, div, field, h, span } from "./dom.js";
import { checkbox, listField, targetForm, typed, typedList } from "./forms.js";
import { listed } from "./judgement.js";
import { badge, when, xidLink } from "./parts.js";
import { address, call, member } from "./visit.js";
import { count, lsnBefore, zoned } from "./words.js";

/** @type {(xid: string) => HTMLElement} */
export const restoreLink = (xid) =>
  h("a", { class: "button", href: address("#/restore", { before: xid }) }, "Look at the database before this");

/** @type {(data: FormData) => Record<string, unknown>} */
const read = (data) => ({
  as_of: zoned(typed(data, "as_of")),
  table: typedList(data, "table"),
  create_roles: data.has("create_roles"),
});

/** @type {(past: import("./documents").PastDatabase) => HTMLElement} */
const restored = ({ outcome, rows, tables, target, as_of: moment, missing }) =>
  card(
    "The past is ready for SQL",
    div(
      "row",
      badge(outcome),
      span("", `Restored ${count(rows, "row")} in ${count(tables, "table")} to ${target}, as of ${moment}.`),
    ),
    listed("Missing", missing),
  );

/** @param {import("./visit.js").Visit} visit The moment is `as_of`, or just before the transaction `before`. */
export async function restore(visit) {
  const { query } = visit;
  const xid = query.get("before");
  /** @type {import("./documents").Commit | null} */
  const next = xid ? await visit.get(member("transactions", xid), { limit: "1" }) : null;
  const origin =
    next && span("faint", "That is just before transaction ", xidLink(next.xid), ", ", when(next.time), ".");
  const result = h("div", { role: "status" });
  const send = async (/** @type {Record<string, unknown>} */ request) => {
    const what = h("p", {}, "It fills the target, which must be empty. The live database stays as it is.");
    if (!(await confirmed(`Restore the database as of ${request.as_of}?`, "Restore", what))) return;
    result.replaceChildren(card("Restoring", h("progress", { "aria-label": "Progress" }), "Keep this page open."));
    const past = await call("POST", "restore", { body: request }).finally(() => result.replaceChildren());
    result.replaceChildren(restored(past));
  };
  const moment = field("As of a time or LSN", {
    name: "as_of",
    id: "as_of",
    required: true,
    placeholder: "14:02, or 15m ago",
    value: next ? lsnBefore(next.lsn) : query.get("as_of"),
    input: () => origin?.remove(),
  });
  return [
    h("h1", {}, "Restore"),
    h(
      "p",
      { class: "faint" },
      "Builds the database of a past moment, to look at with SQL. With no empty database at hand, ",
      h("code", {}, "walback restore"),
      " starts a throwaway server.",
    ),
    targetForm(
      visit,
      { path: "restore", label: "An empty database", verb: "Restore…", read, send },
      div(
        "fields lists",
        div("list", moment, origin),
        listField("Only the table", "table", "all", query.getAll("table")),
      ),
      checkbox("Make the roles that its server lacks", "create_roles", query.get("create_roles") === "true"),
    ),
    result,
  ];
}
