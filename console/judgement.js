// What a plan would do or a job did: its rows, schema steps, conflicts and locks.

import { card, div, h, span, table } from "./dom.js";
import { badge, cells, differences, keyText, xidLinks } from "./parts.js";
import { count, counts, number } from "./words.js";

/** @typedef {import("./documents").Judgement} Judgement */

/** @type {(title: string, items: string[]) => HTMLElement | false} */
export const listed = (title, items) =>
  items.length > 0 &&
  div(
    "",
    h("strong", {}, title),
    h(
      "ul",
      {},
      items.map((item) => h("li", {}, item)),
    ),
  );

/** @type {(judgement: Judgement) => HTMLElement | false} */
export const locks = (judgement) =>
  listed(
    "Table locks: writers wait, and for ACCESS EXCLUSIVE so do readers",
    judgement.locks.map((lock) => `${lock.table} in ${lock.mode} mode: ${lock.reason}`),
  );

/** @type {(judgement: Judgement) => HTMLElement | false} */
export const writerWait = ({ writer_wait: wait }) =>
  !!wait &&
  wait.milliseconds >= 500 &&
  div(
    "notice",
    `Writers would wait for roughly ${Math.round(wait.milliseconds / 1000)} s. `,
    wait.batched_command !== null &&
      `In batches they hardly wait${wait.batched_command.includes(" --columns-last") ? ", with restored columns last" : ""}: `,
    wait.batched_command !== null && h("code", {}, wait.batched_command),
  );

/** @type {(judgement: Judgement) => string[]} */
export const carried = (judgement) =>
  judgement.carried.map(({ table: name, column, rows, from }) =>
    [column ? `${name}.${column}` : name, rows !== null && `in ${count(rows, "row")}`, `from ${from}`]
      .filter(Boolean)
      .join(", "),
  );

/**
 * What the result lacks.
 * @type {(judgement: Judgement) => import("./dom.js").Leaf[]}
 */
export function omissions({ redo, missing }) {
  if (!redo) return [listed("Missing", missing)];
  const { left_out: left, set_aside: aside } = redo;
  const leftOut = xidLinks(left.xids);
  return [
    left.count > 0 &&
      h("p", {}, h("strong", {}, `It leaves out all or part of ${count(left.count, "transaction")}: `), leftOut),
    listed(
      `${count(aside.changes, "change")} set aside; \`walback set-aside list\` has them`,
      aside.groups.map((one) => `${count(one.changes, "change")}${one.object && ` of ${one.object}`}: ${one.reason}`),
    ),
    listed("Not protected, so they stay as the copy has them", redo.unprotected),
    listed("Missing", missing),
  ];
}

/** @type {(judgement: Judgement) => HTMLElement | false} */
export function writes(judgement) {
  const { schema, tables, sample, cascaded, redo } = judgement;
  if (judgement.error && !tables.length && !schema.steps.length) return false;
  const examples = sample
    .slice(0, 8)
    .map((repair) => [
      badge(repair.op),
      repair.table,
      keyText(repair.key),
      differences(repair.current, repair.restored),
    ]);
  return card(
    `${judgement.error ? "If nothing stood in the way, it would write" : "It writes"} ${count(judgement.rows, "row")}`,
    redo && h("p", {}, `${count(redo.applied, "transaction")} onto ${redo.target}, up to LSN ${redo.to_lsn}.`),
    tables.length > 0 &&
      table(
        ["Table", "Writes", "Restores"],
        tables.map((one) => [one.table, counts(one), one.columns.join(", ")]),
      ),
    listed("Schema", schema.steps),
    listed(
      "Not undone, as they cannot be reversed",
      schema.skipped.map((step) => `${step.command}: ${step.reason}`),
    ),
    listed("Later writes come back into", carried(judgement)),
    omissions(judgement),
    listed(
      "Renumbered",
      judgement.renumbered.map(
        (one) => `${one.table}.${one.column} of ${count(one.rows, "later row")} moves up by ${one.shift}`,
      ),
    ),
    cascaded.count > 0 &&
      h(
        "p",
        {},
        h("strong", {}, `It undoes ${count(cascaded.count, "later transaction")} too: `),
        xidLinks(cascaded.xids),
      ),
    locks(judgement),
    writerWait(judgement),
    examples.length > 0 && table(["For example", "Table", "Row", "Now → restored"], examples),
  );
}

/** @type {(judgement: Judgement) => number} */
export const conflictCount = ({ conflicts: found }) =>
  found.open + found.kept_later + found.overwritten + found.resolved;

/** @type {(judgement: Judgement, rows: import("./documents").Conflict[], more: import("./dom.js").Child) => HTMLElement | false} */
export function conflicts(judgement, rows, more) {
  const { open, kept_later: kept, overwritten, resolved } = judgement.conflicts;
  const objections = judgement.schema.conflicts.map(
    (one) => `${one.object} ${one.problem}: ${one.settled?.replaceAll("_", " ") ?? one.hint}`,
  );
  const sums = Object.entries({ open, "settled for the later write": kept, overwritten, resolved }).filter(
    ([, n]) => n > 0,
  );
  const line = (/** @type {import("./documents").Conflict} */ one) => [
    [one.table, h("br"), span("faint", keyText(one.key))],
    [
      badge(one.kind, one.settled ? "" : "bad"),
      one.constraint && ` ${one.constraint}`,
      one.settled && span("", " ", badge(one.settled, "good")),
    ],
    cells(one.old),
    cells(one.bad),
    cells(one.current),
    xidLinks(one.later_xids),
  ];
  return (
    (sums.length > 0 || objections.length > 0) &&
    card(
      "Conflicts with later writes",
      sums.length > 0 && h("p", {}, sums.map(([how, n]) => `${number(n)} ${how}`).join(", ")),
      listed("In the schema", objections),
      rows.length > 0 && table(["Row", "Conflict", "Old", "Bad", "Current", "Later"], rows.map(line)),
      more,
    )
  );
}
