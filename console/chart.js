// The timeline chart: a lane for each table, with a stretch of it chosen by dragging or by keys.

import { div, span, svg } from "./dom.js";
import { member } from "./visit.js";
import { count, counts, duration, number, time, zone } from "./words.js";

/** @typedef {import("./documents").Timeline} Timeline */
/** @typedef {import("./documents").Series} Series */
/** @typedef {[number, number]} Stretch Its start and end, in milliseconds. */
/** @typedef {{width: number, left: number, bottom: number, lane: number, x: (at: number) => number}} Frame */

const OPS = /** @type {const} */ (["inserts", "updates", "deletes"]);
const [TOP, AXIS, RIGHT] = [22, 22, 8];
const LANES = 7;
/** A lane is scaled for at least so many rows, or a single one would look like a spike. */
const LEAST_SCALE = 25;
const TICKS = [
  0.1, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800, 2419200,
];
const HELP =
  "Drag across the chart to select a time. By keyboard: arrows move, Shift extends, Enter selects, Escape clears.";

/** The bucket that the keys were last at, which outlives a new drawing. */
let resting = NaN;

/** @type {(series: Series, at: number) => number} */
const total = (series, at) => series.inserts[at] + series.updates[at] + series.deletes[at];

/** @type {(series: Series) => string} */
const title = (series) => series.table?.replace(/^public\./, "") ?? "all others";

/** @type {(series: Series) => number} */
const peakOf = (series) => Math.max(...series.inserts.map((_, at) => total(series, at)));

/**
 * The tables with the highest peaks, and one lane for all others.
 * @type {(tables: Series[]) => Series[]}
 */
function foremost(tables) {
  if (tables.length <= LANES) return tables;
  const ranked = [...tables].sort(
    (a, b) => Number(a.table === null) - Number(b.table === null) || peakOf(b) - peakOf(a),
  );
  const rest = ranked.splice(LANES - 1);
  const [inserts, updates, deletes] = OPS.map((op) =>
    rest[0][op].map((_, at) => rest.reduce((sum, series) => sum + series[op][at], 0)),
  );
  return [...ranked, { table: null, inserts, updates, deletes }];
}

/** @type {(timeline: Timeline, frame: Frame, series: Series, place: number) => SVGElement} */
function lane(timeline, { width, left, lane: height }, series, place) {
  const [floor, step] = [TOP + (place + 1) * height, (width - left - RIGHT) / timeline.buckets];
  const peak = peakOf(series);
  const paths = { inserts: "", updates: "", deletes: "" };
  for (let at = 0; at < timeline.buckets; at += 1) {
    // On a linear scale one large transaction would flatten all the ordinary traffic.
    const [rows, bar] = [total(series, at), Math.max(step - 1, 1)];
    const tall = Math.max(2, Math.sqrt(rows / Math.max(peak, LEAST_SCALE)) * (height - 6));
    let y = floor;
    for (const op of OPS.filter((name) => series[name][at] > 0)) {
      const part = (tall * series[op][at]) / rows;
      paths[op] += `M${left + at * step},${y}v${-part}h${bar}v${part}z`;
      y -= part;
    }
  }
  const [name, room] = [title(series), Math.floor(left / 8)];
  return svg(
    "g",
    {},
    svg("line", { class: "rule", x1: 0, x2: width - RIGHT, y1: floor + 0.5, y2: floor + 0.5 }),
    svg(
      "text",
      { class: "name", y: floor - 19 },
      svg("title", {}, name),
      name.length > room ? `${name.slice(0, room - 1)}…` : name,
    ),
    svg("text", { y: floor - 5 }, `peak ${number(peak)}`),
    OPS.map((op) => svg("path", { class: op, d: paths[op] })),
  );
}

/** @type {(frame: Frame, whole: Stretch) => SVGElement[]} */
function axis({ width, left, bottom, x }, [start, end]) {
  const step = 1000 * (TICKS.find((seconds) => (end - start) / (1000 * seconds) <= (width - left) / 95) ?? 31536000);
  const shift = new Date(start).getTimezoneOffset() * 60000;
  const ticks = [];
  for (let at = Math.ceil((start - shift) / step) * step + shift; x(at) < width - 30; at += step) {
    const [from, to] =
      step >= 86400000 ? [0, 10] : end - start > 86400000 ? [5, 16] : [11, step >= 60000 ? 16 : step >= 1000 ? 19 : 21];
    ticks.push(
      svg("line", { class: "rule", x1: x(at), x2: x(at), y1: bottom, y2: bottom + 5 }),
      svg("text", { x: x(at), y: bottom + 17, "text-anchor": "middle" }, time(at, true).slice(from, to)),
    );
  }
  return [svg("text", { y: bottom + 17 }, `${time(start).slice(0, 10)} ${zone(new Date(start))}`), ...ticks];
}

/** @type {(timeline: Timeline, frame: Frame) => SVGElement[]} */
function marks(timeline, { bottom, x }) {
  const hatch = svg(
    "pattern",
    { id: "hatch", width: 7, height: 7, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
    svg("line", { class: "hatch", y2: 7 }),
  );
  const gaps = timeline.gaps.map((gap) => {
    const [from, to] = [x(Date.parse(gap.since)), x(Date.parse(gap.until))];
    return svg(
      "rect",
      { class: "gap", x: from, y: TOP, width: Math.max(to - from, 4), height: bottom - TOP, fill: "url(#hatch)" },
      svg("title", {}, `Gap: ${gap.reason}`),
    );
  });
  const commands = timeline.marks.map((mark) => {
    const [at, text] = [x(Date.parse(mark.time)), `${mark.text}${mark.count > 1 ? ` and ${mark.count - 1} more` : ""}`];
    return svg(
      "a",
      { class: `mark ${mark.kind}`, href: `#/${member("transactions", mark.xid)}`, tabindex: -1 },
      svg("title", {}, `${time(mark.time)}: ${text}`),
      svg("line", { x1: at, x2: at, y1: 14, y2: bottom }),
      mark.kind === "undo" ? svg("circle", { cx: at, cy: 9, r: 4.5 }) : svg("path", { d: `M${at},3l6,6l-6,6l-6,-6z` }),
    );
  });
  return [hatch, ...gaps, ...commands];
}

/**
 * What some buckets hold, in words.
 * @type {(timeline: Timeline, first: number, last: number, stretch: Stretch) => string}
 */
function describe(timeline, first, last, [from, to]) {
  const sum = (/** @type {number[]} */ rows) => rows.slice(first, last + 1).reduce((a, b) => a + b, 0);
  const tables = timeline.tables.map((series) => ({
    name: title(series),
    inserts: sum(series.inserts),
    updates: sum(series.updates),
    deletes: sum(series.deletes),
  }));
  const within = timeline.marks.filter((mark) => Date.parse(mark.time) >= from && Date.parse(mark.time) < to);
  const gaps = timeline.gaps.filter((gap) => Date.parse(gap.until) >= from && Date.parse(gap.since) < to);
  const parts = [
    ...gaps.map(() => "a gap"),
    ...within.map((mark) => mark.text),
    ...tables.filter((table) => counts(table)).map((table) => `${table.name}: ${counts(table)}`),
  ];
  return `${time(from, to - from < 1000)} for ${duration((to - from) / 1000)} · ${parts.join(" · ") || "nothing"}`;
}

/** @type {(timeline: Timeline, chosen: Stretch | null, choose: (stretch: Stretch | null) => void, signal: AbortSignal) => HTMLElement} */
export function chart(whole, chosen, choose, signal) {
  const timeline = { ...whole, tables: foremost(whole.tables) };
  const [start, step] = [Date.parse(timeline.since), timeline.bucket_milliseconds];
  const end = start + step * timeline.buckets;
  const height = Math.max(36, Math.min(80, Math.floor(220 / timeline.tables.length)));
  const bottom = TOP + height * Math.max(timeline.tables.length, 1);
  const picture = svg("svg", {
    id: "chart",
    class: "chart",
    height: bottom + AXIS,
    tabindex: 0,
    role: "application",
    "aria-label": `Changes over time. ${HELP}`,
  });
  const [cursor, band] = ["cursor", "chosen"].map((name) => svg("rect", { class: name, y: TOP, height: bottom - TOP }));
  const readout = Object.assign(div("readout", HELP), { role: "status" });
  const bucket = (/** @type {number} */ at) =>
    Math.min(timeline.buckets - 1, Math.max(0, Math.floor((at - start) / step)));

  /** @type {Frame} */
  let frame = { width: 0, left: 0, bottom, lane: height, x: () => 0 };
  let head = bucket(Number.isNaN(resting) ? end : resting);
  /**
   * Where the stretch that is being chosen began.
   * @type {number | null}
   */
  let anchor = null;

  /** @type {(rect: SVGElement, stretch: Stretch | null) => void} */
  const place = (rect, stretch) => {
    rect.setAttribute("x", String(stretch ? frame.x(stretch[0]) : 0));
    rect.setAttribute("width", String(stretch ? frame.x(stretch[1]) - frame.x(stretch[0]) : 0));
  };
  const ends = () => [Math.min(anchor ?? head, head), Math.max(anchor ?? head, head)];
  /** @returns {Stretch} */
  const stretch = () => [start + ends()[0] * step, start + (ends()[1] + 1) * step];
  const moveTo = (/** @type {number} */ to) => {
    head = bucket(start + to * step);
    resting = start + head * step;
    place(cursor, [resting, resting + step]);
    place(band, anchor === null ? chosen : stretch());
    readout.textContent = describe(timeline, ends()[0], ends()[1], stretch());
  };
  const draw = () => {
    const width = picture.getBoundingClientRect().width;
    const left = width < 640 ? 96 : 170;
    const x = (/** @type {number} */ at) =>
      left + Math.min(1, Math.max(0, (at - start) / (end - start))) * (width - left - RIGHT);
    frame = { ...frame, width, left, x };
    const empty = svg("text", { class: "name", x: left, y: bottom - 18 }, "No row changed in this time.");
    const lanes = timeline.tables.map((series, at) => lane(timeline, frame, series, at));
    picture.replaceChildren(
      ...marks(timeline, frame),
      ...(lanes.length ? lanes : [empty]),
      ...axis(frame, [start, end]),
      cursor,
      band,
    );
    place(band, chosen);
  };
  const observer = new ResizeObserver(draw);
  observer.observe(picture);
  signal.addEventListener("abort", () => observer.disconnect());

  const offset = (/** @type {PointerEvent} */ event) =>
    event.clientX - picture.getBoundingClientRect().left - frame.left;
  const under = (/** @type {PointerEvent} */ event) =>
    Math.floor((offset(event) / (frame.width - frame.left - RIGHT)) * timeline.buckets);
  const rest = () => {
    anchor = null;
    place(cursor, null);
    place(band, chosen);
    readout.textContent = HELP;
  };
  picture.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || offset(event) < -8 || (event.target instanceof Element && event.target.closest("a")))
      return;
    picture.setPointerCapture(event.pointerId);
    anchor = bucket(start + under(event) * step);
    moveTo(anchor);
  });
  picture.addEventListener("pointermove", (event) => moveTo(under(event)));
  picture.addEventListener("pointerup", (event) => picture.hasPointerCapture(event.pointerId) && choose(stretch()));
  ["pointerleave", "pointercancel", "blur"].forEach((name) => picture.addEventListener(name, rest));
  picture.addEventListener("keydown", (event) => {
    /** @type {Record<string, number | undefined>} */
    const moves = {
      ArrowLeft: head - 1,
      ArrowRight: head + 1,
      PageUp: head - 10,
      PageDown: head + 10,
      Home: 0,
      End: timeline.buckets,
    };
    const to = moves[event.key];
    if (event.altKey || event.metaKey) return;
    if (to !== undefined) {
      anchor = event.shiftKey ? (anchor ?? head) : null;
      moveTo(to);
    } else if (["Enter", " ", "Escape"].includes(event.key)) {
      choose(event.key === "Escape" ? null : stretch());
    } else {
      return;
    }
    event.preventDefault();
  });

  const legend = div(
    "row",
    OPS.map((op) => span(`key ${op}`, op)),
    span("key command", "schema change or truncate"),
    span("key undo", "undo"),
    timeline.gaps.length > 0 && span("key gap", count(timeline.gaps.length, "gap")),
    span("grow"),
    span("faint", `rows per ${duration(step / 1000)}, square-root scale`),
  );
  return div("stack", legend, picture, readout);
}
