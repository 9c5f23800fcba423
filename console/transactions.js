// Transactions, their differences, and the life of one row.

import { card, div, field, form, h, joined, span, table } from "./dom.js";
import { SELECTION, filters } from "./filters.js";
import { action, badge, differences, freshness, keyText, pager, preview, when, xidLink, xidLinks } from "./parts.js";
import { restoreLink } from "./restore.js";
import { address, go, member } from "./visit.js";
import { author, count, counts } from "./words.js";

/** @typedef {import("./documents").Transaction} Transaction */
/** @typedef {import("./documents").Change} Change */
/** @typedef {import("./documents").Fresh} Fresh */
/** @typedef {import("./visit.js").Visit} Visit */

/** @type {(txn: Transaction) => import("./dom.js").Leaf[]} */
function remarks(txn) {
  return [
    txn.undo &&
      span(
        "",
        badge("undo", "good"),
        " of plan ",
        h("a", { href: `#/${member("plans", txn.undo.plan)}` }, txn.undo.plan),
      ),
    txn.undone_by.length > 0 && span("", badge("undone", "good"), " by ", xidLinks(txn.undone_by)),
    ...txn.labels.map((label) => `label ${label}`),
    txn.origin && `origin ${txn.origin}`,
    txn.truncated.length > 0 && h("strong", {}, `TRUNCATE ${txn.truncated.join(", ")}`),
  ].filter(Boolean);
}

/** @type {(command: Transaction["schema_changes"][0]) => HTMLElement} */
const commandName = (command) => h("strong", {}, `${command.tag} ${command.objects.join(", ")}`);

/** @type {(transactions: Transaction[]) => HTMLElement} */
export function listing(transactions) {
  const hasAuthors = transactions.some((txn) => txn.by);
  return table(
    ["Transaction", "Committed", "Changes", hasAuthors ? "By" : ""],
    transactions.map((txn) => {
      const parts = [
        ...remarks(txn),
        ...txn.schema_changes.map(commandName),
        ...txn.tables.map((one) => `${one.table}: ${counts(one)}`),
      ];
      const shown = [...parts.slice(0, 6), parts.length > 6 && `and ${parts.length - 6} more`];
      return [xidLink(txn.xid), when(txn.time), joined(shown, " · "), span("faint", author(txn.by))];
    }),
  );
}

/** @type {(change: Change) => HTMLElement} */
export function rowLink(change) {
  const row = change.before ?? change.after ?? {};
  const key = change.key_columns.map((name) => `${name}='${row[name]?.replaceAll("'", "''")}'`);
  if (!key.length) return span("faint", change.op === "update" ? keyText(row) : "no key");
  const text = keyText(Object.fromEntries(change.key_columns.map((name) => [name, row[name]])));
  return h("a", { href: address("#/history", { table: change.table, key }), title: "This row's history" }, text);
}

/** @param {Visit} visit */
async function one(visit) {
  const cursor = visit.query.get("cursor");
  /** @type {Transaction & Fresh & {changes: import("./documents").Page<Change>}} */
  const txn = await visit.get(member("transactions", visit.id), { limit: "50" });
  /** @type {import("./documents").Page<Change>} */
  const page = cursor ? await visit.get("changes", { xid: txn.xid, cursor, limit: "50" }) : txn.changes;
  const select = { xid: [txn.xid] };
  visit.mention("POST", "plans", { kind: "undo", select });
  const rows = page.items.map((change) => [
    badge(change.op),
    change.table,
    rowLink(change),
    differences(change.before, change.after),
  ]);
  return [
    div(
      "row",
      h("h1", { class: "grow" }, `Transaction ${txn.xid}`),
      restoreLink(txn.xid),
      h("a", { class: "button", href: address("#/redo", { except: `xid=${txn.xid}` }) }, "Redo without it"),
      action("Preview undo", "primary", () => preview({ select })),
    ),
    freshness(txn),
    h(
      "section",
      { class: "card" },
      h("p", {}, "Committed ", when(txn.time), ` at LSN ${txn.lsn}`, txn.by && `, by ${author(txn.by)}`),
      remarks(txn).map((remark) => h("p", {}, remark)),
      txn.schema_changes.map((command) => [
        h("p", {}, commandName(command)),
        command.statement && h("pre", { tabindex: 0 }, command.statement.trim()),
      ]),
      txn.tables.length > 0 &&
        table(
          ["Table", "Changes", "Columns"],
          txn.tables.map((own) => [own.table, counts(own), own.columns.join(", ")]),
        ),
    ),
    rows.length > 0 &&
      card("Differences", table(["", "Table", "Row", "Cells"], rows), pager(visit, page.next_cursor, "Next rows")),
  ];
}

/** @param {Visit} visit */
export async function transactions(visit) {
  if (visit.id) return one(visit);
  /** @type {import("./documents").Page<Transaction> & Fresh} */
  const page = await visit.get("transactions", { ...visit.pick([...SELECTION, "cursor"]), limit: "50" });
  return [
    h("h1", {}, "Transactions"),
    filters(visit, ["since", "until"]),
    freshness(page),
    h(
      "section",
      { class: "card" },
      page.items.length ? listing(page.items) : span("faint", "Nothing in the journal matches."),
      pager(visit, page.next_cursor, "Older"),
    ),
  ];
}

/** @param {Visit} visit */
export function historyForm(visit) {
  const keys = visit.query.has("key") ? visit.query.getAll("key") : [""];
  return form(
    "fields",
    (data) => go(address("#/history", { table: String(data.get("table")), key: data.getAll("key").map(String) })),
    field("Table", {
      name: "table",
      id: "row-table",
      required: true,
      placeholder: "customer",
      value: visit.query.get("table"),
    }),
    keys.map((value, at) =>
      field("Key", {
        name: "key",
        id: `row-key-${at}`,
        required: at === 0,
        placeholder: "7, or email=ada@example.com",
        value,
      }),
    ),
    h("button", { class: "primary", id: "row-show" }, "Show"),
  );
}

/** @param {Visit} visit */
export async function history(visit) {
  const head = [h("h1", {}, "Row history"), historyForm(visit)];
  if (!visit.query.get("table")) {
    visit.mention("GET", address("history", { table: "customer", key: "7" }));
    return head;
  }
  /** @type {import("./documents").RowHistory & Fresh} */
  const life = await visit.get("history", { ...visit.pick(["table", "key", "cursor"]), limit: "50" });
  const rows = life.items.map((change) => [
    xidLink(change.xid),
    when(change.time),
    badge(change.op),
    change.command ? `${change.command} (all rows of ${change.table})` : differences(change.before, change.after),
    span("faint", [change.table !== life.table && `in ${change.table}`, author(change.by)].filter(Boolean).join(", ")),
  ]);
  return [
    ...head,
    freshness(life),
    card(
      `${life.table} ${keyText(life.key)}: ${count(life.total, "change")}`,
      rows.length
        ? table(["Transaction", "Committed", "", "Cells", ""], rows)
        : span("faint", "The journal has no change to this row."),
      pager(visit, life.next_cursor, "Older"),
    ),
  ];
}
