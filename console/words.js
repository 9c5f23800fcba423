// Numbers, times and commands as text.

/** @typedef {import("./documents").Author} Author */
/** @typedef {import("./documents").Counts} Counts */

/** @type {Record<string, string>} */
export const RULE_EFFECTS = {
  leave_alone: "its rows are left alone",
  delta: "later differences are kept",
  merge: "later writes are merged",
  touch: "gets the present time in each row that is written",
};

/** @type {(n: number) => string} */
export const number = (n) => n.toLocaleString("en-US");

/** @type {(n: number, noun: string) => string} */
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

/** @type {(counts: Counts) => string} */
export function counts({ inserts, updates, deletes }) {
  const parts = Object.entries({ insert: inserts, update: updates, delete: deletes });
  return parts
    .filter(([, n]) => n > 0)
    .map(([noun, n]) => count(n, noun))
    .join(", ");
}

/** @type {(n: number | null) => string} */
export function bytes(n) {
  if (n === null) return "unknown";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${(n / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  const units = Object.entries({ d: 86400, h: 3600, min: 60, s: 1, ms: 0.001 });
  const [unit, length] = units.find(([, size]) => seconds >= size) ?? ["s", 1];
  return `${Number((seconds / length).toFixed(1))} ${unit}`;
}

/** @type {(n: number) => string} */
const two = (n) => String(n).padStart(2, "0");

/**
 * The browser's offset from UTC at a time, such as +01:00.
 * @type {(at: Date) => string}
 */
export function zone(at) {
  const minutes = -at.getTimezoneOffset();
  return `${minutes < 0 ? "-" : "+"}${two(Math.floor(Math.abs(minutes) / 60))}:${two(Math.abs(minutes) % 60)}`;
}

/**
 * Local, such as 2026-03-01 14:02:30.
 * @type {(at: string | number, milliseconds?: boolean) => string}
 */
export function time(at, milliseconds = false) {
  const date = new Date(at);
  const shifted = new Date(date.getTime() - date.getTimezoneOffset() * 60000);
  return shifted
    .toISOString()
    .slice(0, milliseconds ? 23 : 19)
    .replace("T", " ");
}

/**
 * The API wants a zone, so a time that was typed without one gets the browser's.
 * @type {(typed: string) => string}
 */
export function zoned(typed) {
  const [whole, day, clock] = /^(\d{4}-\d\d-\d\d)?[ T]?(\d\d?:\d\d(?::[\d.]+)?)?$/.exec(typed) ?? [];
  return whole
    ? `${typed} ${zone(day ? new Date(`${day}T${(clock ?? "00:00").replace(/^\d:/, "0$&")}`) : new Date())}`
    : typed;
}

/**
 * The last LSN at which a commit had not yet happened.
 * @type {(lsn: string) => string}
 */
export function lsnBefore(lsn) {
  const [high, low] = lsn.split("/").map((half) => parseInt(half, 16));
  const halves = low ? [high, low - 1] : [high - 1, 0xffffffff];
  return halves.map((half) => half.toString(16).toUpperCase()).join("/");
}

/** @type {(by: Author | null) => string} */
export function author(by) {
  if (!by) return "";
  const place = [by.application, by.address && `from ${by.address}`].filter(Boolean).join(" ");
  return `${by.role}${by.acting_as.length ? ` as ${by.acting_as.join(", ")}` : ""}${place && ` (${place})`}`;
}

/**
 * One word for a POSIX shell.
 * @type {(text: string) => string}
 */
export const shellWord = (text) => (/^[\w.,=/:@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** @type {(selection: import("./documents").Selection) => [string, string | boolean][]} */
const pairs = (selection) =>
  Object.entries(selection).flatMap(([name, given]) =>
    [name === "xid" ? String(given) : given]
      .flat()
      .filter(Boolean)
      .map((value) => /** @type {[string, string | boolean]} */ ([name, value])),
  );

/**
 * A selection as a group of `except`.
 * @type {(selection: import("./documents").Selection) => string}
 */
export function group(selection) {
  const word = (/** @type {string} */ text) =>
    /^[\w.,/:*?-]+$/.test(text) ? text : `'${text.replace(/['\\]/g, "\\$&")}'`;
  return pairs(selection)
    .map(([name, value]) => `${name}=${word(String(value))}`)
    .join(" ");
}

/**
 * A selection as flags.
 * @type {(selection: import("./documents").Selection) => string}
 */
export function flags(selection) {
  return pairs(selection)
    .map(([name, value]) => `--${name.replaceAll("_", "-")}${value === true ? "" : ` ${shellWord(String(value))}`}`)
    .join(" ");
}
