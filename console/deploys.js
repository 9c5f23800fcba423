// The deploys in the journal, their migrations, and the ways to take them back.

import { div, h, span, table } from "./dom.js";
import { checkbox, given } from "./forms.js";
import { action, badge, freshness, pager, preview, when, xidLinks } from "./parts.js";
import { restoreLink } from "./restore.js";
import { go } from "./visit.js";
import { count } from "./words.js";

/** @typedef {import("./documents").Deploy} Deploy */
/** @typedef {import("./documents").Migration} Migration */
/** @typedef {(name: string, value: string) => object} Select */

/**
 * `newest` is the last migration that is still applied, to which there is no going back.
 * @type {(deploy: Deploy, select: Select, newest: Migration | undefined) => HTMLElement}
 */
function deployCard({ id, tool, time, undone, migrations }, select, newest) {
  /** @type {(label: string, look: string, name: string, value: string) => HTMLElement} */
  const button = (label, look, name, value) => {
    const element = action(label, look, () => preview({ select: select(name, value) }));
    element.setAttribute("aria-label", `${label}: ${value}`);
    return element;
  };
  const hasTenants = migrations.some((one) => one.version_table !== migrations[0].version_table);
  const rows = migrations.map((one) => [
    [h("strong", {}, one.name), hasTenants && div("faint", one.version_table)],
    one.destroyed.length ? one.destroyed.map((what) => div("", what)) : span("faint", "nothing"),
    [...xidLinks(one.xids), one.unclear > 0 && div("", badge(count(one.unclear, "unclear transaction"), "warn"))],
    one.undone
      ? badge("undone", "good")
      : div(
          "row",
          button("Preview undo", "", "migration", one.name),
          one !== newest && button("Preview going back to it", "", "back_to", one.name),
        ),
  ]);
  const [first] = migrations[0].xids;
  const isLatest = migrations.some((one) => one === newest);
  return h(
    "section",
    { class: "card deploy" },
    div(
      "row",
      h("h2", {}, `Deploy ${id}`),
      span("faint grow", `by ${tool}, `, when(time)),
      first && restoreLink(first),
      undone ? badge("undone", "good") : button("Preview undo of the deploy", isLatest ? "primary" : "", "deploy", id),
    ),
    table(["Migration", "Destroyed", "Transactions", ""], rows),
  );
}

/** @param {import("./visit.js").Visit} visit */
export async function deploys(visit) {
  /** @type {import("./documents").Page<Deploy> & import("./documents").Fresh} */
  const page = await visit.get("migrations", { ...visit.pick(["cursor"]), limit: "10" });
  const takesUnclear = visit.query.get("include_unclear") === "true";
  /** @type {Select} */
  const select = (name, value) => given({ [name]: [value], include_unclear: takesUnclear });
  const applied = page.items.flatMap((one) => [...one.migrations].reverse()).filter((one) => !one.undone);
  const newest = visit.query.has("cursor") ? undefined : applied[0];
  const standing = page.items.find((one) => !one.undone);
  if (standing) visit.mention("POST", "plans", { kind: "undo", select: select("deploy", standing.id) });
  const unclear = checkbox("Take in the unclear transactions, such as a backfill's", "include_unclear", takesUnclear);
  unclear.addEventListener("change", () =>
    go(visit.link({ ...visit.pick(["cursor"]), include_unclear: takesUnclear ? null : "true" })),
  );
  return [
    div("row", h("h1", { class: "grow" }, "Deploys"), standing && unclear),
    freshness(page),
    page.items.map((one) => deployCard(one, select, newest)),
    page.items.length === 0 &&
      h(
        "section",
        { class: "card" },
        span(
          "faint",
          "The journal has no migration. For a tool that walback does not know, start ",
          h("code", {}, "serve"),
          " with ",
          h("code", {}, "--version-table TABLE.COLUMN"),
          ".",
        ),
      ),
    pager(visit, page.next_cursor, "Older"),
  ];
}
