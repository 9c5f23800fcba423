// The first view: the chart, and the report on what is selected in it.

import { chart } from "./chart.js";
import { card, div, h, joined, span, table } from "./dom.js";
import { FILTERS, SELECTION, filters } from "./filters.js";
import { action, badge, freshness, preview, sentence, when, xidLink, xidLinks } from "./parts.js";
import { restoreLink } from "./restore.js";
import { listing } from "./transactions.js";
import { address, go } from "./visit.js";
import { author, count, counts, number } from "./words.js";

/** @typedef {import("./documents").Report} Report */
/** @typedef {import("./documents").Fresh} Fresh */
/** @typedef {import("./visit.js").Visit} Visit */

const RANGES = Object.entries({ "15 min": "15m ago", "1 h": "1h ago", "24 h": "24h ago", All: "" });

/** @type {(found: import("./documents").Suspect, at: number) => HTMLElement} */
function suspect(found, at) {
  const facts = [
    badge(found.kind, "warn"),
    " transaction ",
    xidLink(found.xid),
    ", ",
    when(found.began),
    found.by && `, by ${author(found.by)}`,
  ];
  const next = found.undone_by.length
    ? span("", badge("undone", "good"), " by ", xidLinks(found.undone_by))
    : action("Preview undo", at === 0 ? "primary" : "", () => preview({ select: found.select }));
  return div(
    "suspect",
    span("faint", at + 1),
    div("stack", h("p", {}, h("strong", {}, sentence(found.reason))), h("p", { class: "faint" }, facts)),
    next,
  );
}

/** @type {(visit: Visit, report: Report) => HTMLElement} */
function suspects(visit, report) {
  const limit = String(Math.min(1000, report.suspects.length * 4));
  return card(
    "Suspects",
    report.suspects.map(suspect),
    report.suspects.length === 0 &&
      h(
        "p",
        { class: "faint" },
        "Nothing here looks like damage. Filter by the column that is wrong, or look up a row's history.",
      ),
    report.more_suspects > 0 && h("a", { href: visit.link({ limit }) }, `${number(report.more_suspects)} more`),
  );
}

/** @type {(visit: Visit, report: Report) => HTMLElement} */
function tables(visit, report) {
  const rows = report.tables.slice(0, 30).map((one) => {
    const column = (/** @type {string} */ name) =>
      /^[a-z_][a-z0-9_]*$/.test(name) ? name : `"${name.replaceAll('"', '""')}"`;
    const columns = one.columns.map((changed) =>
      h(
        "a",
        { href: visit.link({ table: one.table, column: column(changed.column) }), title: count(changed.rows, "row") },
        changed.column,
      ),
    );
    const said = [counts(one), one.truncated && "truncated", one.altered && "schema change"].filter(Boolean).join(", ");
    return [h("a", { href: visit.link({ table: one.table }) }, one.table), said, joined(columns)];
  });
  const authors = report.authors
    .slice(0, 8)
    .map((by) => [
      author(by),
      [by.rows && count(by.rows, "row change"), by.schema_changes && count(by.schema_changes, "schema change")]
        .filter(Boolean)
        .join(", "),
    ]);
  if (report.rows_without_author) authors.push(["not recorded", count(report.rows_without_author, "row change")]);
  return card(
    "What changed",
    table(["Table", "Changes", "Columns"], rows),
    report.tables.length > rows.length &&
      span("faint", `and ${count(report.tables.length - rows.length, "more table")}`),
    authors.length > 0 && table(["Who", ""], authors),
  );
}

/** @param {Visit} visit `from` and `to` bound the chart; `since` and `until` what is selected in it. */
export async function timeline(visit) {
  const [from, to, since, until] = ["from", "to", "since", "until"].map((name) => visit.query.get(name));
  const narrowed = visit.pick(FILTERS);
  const selection = { ...narrowed, since: since ?? from, until: until ?? to };
  /** @type {[import("./documents").Timeline & Fresh, Report & Fresh, import("./documents").Page<import("./documents").Transaction>]} */
  const [shape, report, latest] = await Promise.all([
    visit.get("timeline", { ...narrowed, since: from, until: to }),
    visit.get("report", { ...selection, limit: visit.query.get("limit") ?? "5" }),
    visit.get("transactions", { ...selection, limit: "8" }),
  ]);

  const stretch = [since, until].map((at) => Date.parse(at ?? ""));
  const chosen = stretch.some(Number.isNaN) ? null : /** @type {[number, number]} */ ([stretch[0], stretch[1] + 1]);
  const picture = chart(
    shape,
    chosen,
    (next) => {
      go(
        visit.link({
          since: next && new Date(next[0]).toISOString(),
          until: next && new Date(next[1] - 1).toISOString(),
        }),
      );
    },
    visit.signal,
  );
  const ranges = RANGES.map(([label, start]) =>
    h("a", { href: visit.link({ from: start, to: null, since: null, until: null }) }, label),
  );

  const { began, ended } = report;
  const isNarrowed = Object.keys(visit.pick(SELECTION)).length > 0;
  const summary =
    began && ended
      ? span(
          "grow",
          h("strong", {}, `${isNarrowed ? "Selected: " : ""}${count(report.changes, "row change")}`),
          " from ",
          when(began.time),
          " to ",
          when(ended.time),
        )
      : span("grow faint", "Nothing in the journal matches.");
  const actions = [
    chosen &&
      h("a", { class: "button", href: visit.link({ from: since, to: until, since: null, until: null }) }, "Zoom in"),
    chosen && h("a", { class: "button", href: visit.link({ since: null, until: null }) }, "Clear"),
    began && isNarrowed && restoreLink(began.xid),
    !began &&
      chosen &&
      h("a", { class: "button", href: address("#/restore", { as_of: since }) }, "Look at the database then"),
    began &&
      ended &&
      isNarrowed &&
      action("Preview undo of all this", "", () =>
        preview({ select: { ...narrowed, from_lsn: began.lsn, to_lsn: ended.lsn } }),
      ),
  ];
  return [
    div("row", h("h1", { class: "grow" }, "Timeline"), ranges),
    filters(visit, ["from", "to"]),
    freshness(shape, report),
    h("section", { class: "card", "aria-label": "Chart" }, picture, div("row", summary, actions)),
    began && div("columns", suspects(visit, report), tables(visit, report)),
    began &&
      card(
        "Latest transactions",
        listing(latest.items),
        latest.next_cursor !== null && h("a", { href: address("#/transactions", selection) }, "All of them"),
      ),
  ];
}
