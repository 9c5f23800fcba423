// The form that plans a redo. Its plan is shown and run like an undo's.

import { div, field, h } from "./dom.js";
import { checkbox, formAddress, listField, menu, targetForm, typed, typedList } from "./forms.js";
import { preview } from "./parts.js";
import { group, zoned } from "./words.js";

/**
 * The form, filled in as for this request.
 * @type {(request: import("./documents").Plan["request"]) => string}
 */
export const redoAddress = (request) =>
  formAddress("redo", {
    ...request,
    except: request.except.map(group),
    on_conflict: request.on_conflict === "keep-later" && request.on_conflict,
  });

/** @type {(data: FormData) => Record<string, unknown>} */
const read = (data) => ({
  kind: "redo",
  except: typedList(data, "except"),
  delta: typedList(data, "delta"),
  start_at: typed(data, "start_at"),
  stop_at: zoned(typed(data, "stop_at")),
  ddl: typed(data, "ddl"),
  set_aside: typed(data, "set_aside"),
  on_conflict: data.has("on_conflict") && "keep-later",
  no_dependents: data.has("no_dependents"),
});

/** @param {import("./visit.js").Visit} visit */
export async function redo(visit) {
  const { query } = visit;
  /** @type {(label: string, name: string, placeholder: string) => HTMLElement} */
  const text = (label, name, placeholder) => field(label, { name, id: name, placeholder, value: query.get(name) });
  return [
    h("h1", {}, "Redo"),
    h(
      "p",
      { class: "faint" },
      "Rolls a restored copy forward without the bad work. The live database stays as it is. Restore the copy from a ",
      h("a", { href: "#/points" }, "point"),
      " or a backup first.",
    ),
    targetForm(
      visit,
      { path: "plans", label: "The copy", verb: "Preview redo", read, send: preview },
      div(
        "fields lists",
        listField("Leave out", "except", "xid=8841, or table=doc where='tenant = 7'", query.getAll("except")),
        listField("Apply as differences", "delta", "table.column", query.getAll("delta")),
      ),
      div(
        "fields menus",
        text("Start at a point or LSN", "start_at", "where the copy is"),
        text("Stop at a time or LSN", "stop_at", "now"),
        menu("Replay schema changes", "ddl", "as in the last run, else on", ["on", "off"], query.get("ddl")),
        menu("If a change does not fit, set aside the", "set_aside", "transaction", ["change"], query.get("set_aside")),
      ),
      div(
        "row",
        checkbox(
          "Accept later work that may rest on what is left out",
          "on_conflict",
          query.get("on_conflict") === "keep-later",
        ),
        checkbox(
          "Apply the changes that depend on those left out",
          "no_dependents",
          query.get("no_dependents") === "true",
        ),
      ),
    ),
  ];
}
