// The pieces that several views share.

import { card, div, h, joined, span } from "./dom.js";
import { Refusal, call, go, member } from "./visit.js";
import { time, zone } from "./words.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {import("./documents").Problem} Problem */
/** @typedef {import("./documents").Values} Values */

const VALUE_CHARS = 160;
const MISTAKE_MILLISECONDS = 1500;

/** @type {Record<string, string>} */
const TONES = {
  complete: "good",
  streaming: "good",
  following: "good",
  insert: "good",
  partial: "warn",
  paused: "warn",
  starting: "warn",
  reconnecting: "warn",
  running: "warn",
  "catching-up": "warn",
  refused: "bad",
  failed: "bad",
  halted: "bad",
  stalled: "bad",
  delete: "bad",
  truncate: "bad",
  ddl: "bad",
};

/** @type {(word: string, tone?: string) => HTMLElement} */
export const badge = (word, tone = TONES[word] ?? "") => span(`badge ${tone}`, word.replaceAll("_", " "));

/** @type {(at: string) => HTMLElement} */
export const when = (at) =>
  h("time", { class: "nowrap", datetime: at, title: `${time(at, true)}${zone(new Date(at))}` }, time(at));

/** @type {(xid: string) => HTMLElement} */
export const xidLink = (xid) => h("a", { href: `#/${member("transactions", xid)}` }, xid);

/** @type {(xids: string[]) => import("./dom.js").Leaf[]} */
export const xidLinks = (xids) => joined([...xids.slice(0, 8).map(xidLink), xids.length > 8 && "…"]);

/** @type {(text: string) => string} */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @type {(problem: Problem, tone?: string) => HTMLElement} */
export function problem({ title, detail, hint }, tone = "bad") {
  return h(
    "div",
    { class: `notice ${tone}`, role: "alert" },
    h("strong", {}, sentence(title)),
    detail ? h("p", {}, detail) : null,
    hint ? h("p", {}, `Next: ${hint}`) : null,
  );
}

/** @type {(error: unknown) => HTMLElement} */
export const failure = (error) =>
  problem(error instanceof Refusal ? error.problem : { code: "console", title: String(error) });

/** @type {(texts: string[]) => HTMLElement[]} */
export const warnings = (texts) => [...new Set(texts)].map((text) => div("notice warn", `Warning: ${text}`));

/**
 * What the journal could not tell.
 * @type {(...answers: import("./documents").Fresh[]) => HTMLElement[]}
 */
export function freshness(...answers) {
  const stale = answers[0].journal.problem;
  return [
    ...(stale ? [problem(stale, "warn")] : []),
    ...warnings(answers.flatMap((answer) => answer.journal.warnings)),
  ];
}

/**
 * A value as text. NULL and the empty string stand apart, and a long one is cut, from character `from` on.
 * @type {(text: string | null, tone?: string, from?: number) => HTMLElement}
 */
export function value(text, tone = "", from = 0) {
  const element = h(tone === "bad" ? "del" : tone === "good" ? "ins" : "span", {
    class: `value ${tone} ${text ? "" : "absent"}`,
  });
  if (!text || text.length <= VALUE_CHARS) {
    element.append(text || (text === null ? "NULL" : "empty"));
  } else {
    const more = h(
      "button",
      { class: "quiet", type: "button", click: () => element.replaceChildren(text) },
      "show all",
    );
    element.append(
      `${from ? "…" : ""}${text.slice(from, from + VALUE_CHARS)}${from + VALUE_CHARS < text.length ? "…" : ""}`,
      more,
    );
  }
  return element;
}

/** @type {(row: Values | null) => HTMLElement} */
export function cells(row) {
  return row
    ? div(
        "cells",
        Object.entries(row).map(([name, text]) => [span("faint", name), span("", value(text))]),
      )
    : span("faint", "no row");
}

/**
 * The cells that differ, or the whole row if it came or went.
 * @type {(before: Values | null, after: Values | null) => HTMLElement}
 */
export function differences(before, after) {
  if (!before || !after) return cells(before ?? after);
  const changed = Object.entries(before)
    .filter(([name, old]) => old !== after[name])
    .map(([name, old]) => {
      const now = after[name];
      let common = 0;
      while (old && now && common < old.length && old[common] === now[common]) common += 1;
      const from = common > VALUE_CHARS / 2 ? common - 30 : 0;
      return [span("faint", name), span("", value(old, "bad", from), " → ", value(now, "good", from))];
    });
  return changed.length ? div("cells", changed) : span("faint", "no value changed");
}

/** @type {(key: Values) => string} */
export const keyText = (key) =>
  Object.entries(key)
    .map(([name, text]) => `${name}=${text?.slice(0, 60) ?? "NULL"}`)
    .join(" ");

/** @type {(command: string) => HTMLElement} */
export function copyable(command) {
  const text = h("pre", { class: "grow", tabindex: 0 }, command);
  const copy = () => {
    getSelection()?.selectAllChildren(text);
    // Only a secure page has a clipboard. Elsewhere the selection must do.
    navigator.clipboard?.writeText(command).catch(() => {});
  };
  return div("command", text, h("button", { type: "button", click: copy }, "Copy"));
}

/** @type {(commands: string[]) => HTMLElement} */
export const curl = (commands) => Object.assign(card("The same with curl", commands.map(copyable)), { id: "curl" });

/** @type {(visit: import("./visit.js").Visit, next: string | null, label: string) => Child} */
export function pager(visit, next, label) {
  const first = visit.query.has("cursor") && h("a", { class: "button", href: visit.link({}) }, "First page");
  const more = next !== null && h("a", { class: "button", href: visit.link({ cursor: next }) }, label);
  return (first || more) && div("row", first, more);
}

/**
 * Runs `work`, and shows its error just after `anchor`'s block.
 * @type {(anchor: Element, work: () => Promise<unknown>) => Promise<void>}
 */
export async function attempt(anchor, work) {
  if (anchor.getAttribute("aria-disabled")) return;
  anchor.setAttribute("aria-disabled", "true");
  document.querySelector("#mishap")?.remove();
  try {
    await work();
  } catch (error) {
    const notice = Object.assign(failure(error), { id: "mishap" });
    (anchor.closest("main > *") ?? anchor).after(notice);
    notice.scrollIntoView({ block: "nearest" });
  }
  anchor.removeAttribute("aria-disabled");
}

/** @type {(label: string, look: string, work: () => Promise<unknown>) => HTMLButtonElement} */
export function action(label, look, work) {
  const button = h("button", { type: "button", class: look }, label);
  button.addEventListener("click", () => attempt(button, work));
  return button;
}

/**
 * Makes a plan, which changes nothing, and goes to it. A mistake in the request is found early, so it waits for a
 * moment where the form still has what was typed.
 * @type {(request: object) => Promise<void>}
 */
export async function preview(request) {
  const here = location.hash;
  const job = await call("POST", "plans?wait=false", { body: { kind: "undo", ...request } });
  const path = member("jobs", job.id);
  const patience = new AbortController();
  setTimeout(() => patience.abort(), MISTAKE_MILLISECONDS);
  const ended = await call("GET", `${path}?wait=true`, { signal: patience.signal }).catch(() => null);
  if (location.hash !== here) return;
  if (ended?.error && !ended.plan) throw new Refusal(ended.error);
  go(`#/${path}`);
}
