// Later writes that put back a bad value which an undo took out.

import { card, div, h, span, table } from "./dom.js";
import { action, differences, failure, freshness, pager, preview, when, xidLink } from "./parts.js";
import { rowLink } from "./transactions.js";
import { address, call, member } from "./visit.js";
import { count } from "./words.js";

/** @typedef {import("./documents").Page<import("./documents").Change> & import("./documents").Fresh} Found */
/** @typedef {import("./visit.js").Visit} Visit */

/** @type {(job: string) => string} */
export const relapsesPath = (job) => `${member("jobs", job)}/relapses`;

/** @type {(relapsed: import("./documents").Relapsed) => HTMLElement} */
export const relapseNotice = ({ job, changes }) =>
  div(
    "notice warn",
    h(
      "p",
      {},
      h("strong", {}, `${count(changes, "later change")} put back bad values that ${job} took out. `),
      h("a", { href: `#/${member("relapses", job)}` }, "See the relapses"),
    ),
  );

/** @type {(job: string, found: Found, more: import("./dom.js").Child) => HTMLElement} */
function listing(job, found, more) {
  const rows = found.items.map((change) => [
    xidLink(change.xid),
    when(change.time),
    change.table,
    rowLink(change),
    change.before ? differences(change.before, change.after) : "inserted again",
  ]);
  const undo = action("Preview undo of the relapses", "primary", () => preview({ select: { relapses: [job] } }));
  return card(
    "Relapses",
    freshness(found),
    rows.length
      ? [
          div("row", span("grow", `These writes put back values that ${job} took out. Their other cells are kept.`), undo),
          table(["Transaction", "Committed", "Table", "Row", "Cells"], rows),
        ]
      : span("faint", `No later write has put back a value that ${job} took out.`),
    more,
  );
}

/**
 * The first few, for the page of a job that has committed.
 * @type {(visit: Visit, job: string) => Promise<HTMLElement>}
 */
export async function firstRelapses(visit, job) {
  try {
    /** @type {Found} */
    const found = await call("GET", address(relapsesPath(job), { limit: "10" }), { signal: visit.signal });
    const all = h("a", { href: `#/${member("relapses", job)}` }, "All of them");
    return listing(job, found, found.next_cursor !== null && all);
  } catch (error) {
    return card("Relapses", failure(error));
  }
}

/** @param {Visit} visit */
export async function relapses(visit) {
  /** @type {Found} */
  const found = await visit.get(relapsesPath(visit.id), { ...visit.pick(["cursor"]), limit: "50" });
  visit.mention("POST", "plans", { kind: "undo", select: { relapses: [visit.id] } });
  return [
    h("h1", {}, `After the undo ${visit.id}`),
    listing(visit.id, found, pager(visit, found.next_cursor, "More")),
  ];
}
