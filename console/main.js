// Signs in, and shows the view that the address names.

import { deploys } from "./deploys.js";
import { card, div, field, form, h, nodes } from "./dom.js";
import { filters, trust, untrusted } from "./filters.js";
import { targets } from "./forms.js";
import { followers, health, points } from "./health.js";
import { jobs } from "./jobs.js";
import { badge, curl, failure, problem } from "./parts.js";
import { plans } from "./plans.js";
import { redo } from "./redo.js";
import { relapseNotice, relapses } from "./relapses.js";
import { restore } from "./restore.js";
import { rules } from "./rules.js";
import { timeline } from "./timeline.js";
import { history, historyForm, transactions } from "./transactions.js";
import { Refusal, Visit, call, token } from "./visit.js";
import { count } from "./words.js";

/** @typedef {import("./dom.js").Child} Child */

/** @type {Map<string, (visit: Visit) => Promise<Child[]>>} */
const VIEWS = new Map([
  ...Object.entries({ timeline, transactions, history, deploys, plans, jobs, relapses }),
  ...Object.entries({ rules, restore, redo, points, followers, health }),
]);
const THEME = "walback.theme";
const PULSE_MILLISECONDS = 15000;

const [main, pulse, alerts, theme, leave, skip] = ["view", "pulse", "alerts", "theme", "leave", "skip"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);
let leaving = new AbortController();
let shown = "";
/** @type {unknown} */
let linkFailure = null;

/** @type {(isWrong: boolean) => Child[]} */
function signIn(isWrong) {
  const submit = (/** @type {FormData} */ data) => {
    token.set(String(data.get("token")).trim(), data.has("lasting"));
    start();
  };
  return [
    form(
      "card narrow",
      submit,
      h("h1", {}, "Sign in"),
      linkFailure ? failure(linkFailure) : null,
      isWrong && problem({ code: "unauthorized", title: "that token is wrong" }),
      h(
        "p",
        { class: "faint" },
        "Paste the token that ",
        h("code", {}, "serve"),
        " uses, or open the address that ",
        h("code", {}, "walback console"),
        " prints.",
      ),
      div(
        "fields",
        field("Token", { name: "token", id: "token", type: "password", required: true, pattern: "\\s*[!-~]+\\s*" }),
      ),
      div(
        "row",
        h("label", { class: "grow" }, h("input", { type: "checkbox", name: "lasting" }), " Keep it in this browser"),
        h("button", { class: "primary" }, "Sign in"),
      ),
    ),
  ];
}

/**
 * What lets the operator correct the input behind an error.
 * @type {(visit: Visit) => Child}
 */
function inputs(visit) {
  if (visit.view === "history") return historyForm(visit);
  if (visit.view === "timeline") return filters(visit, ["from", "to"]);
  return visit.view === "transactions" && !visit.id && filters(visit, ["since", "until"]);
}

/** @type {(visit: Visit) => Promise<Child[]>} */
async function content(visit) {
  const [view, conditions] = [VIEWS.get(visit.view), untrusted(visit)];
  if (!token.get()) return signIn(false);
  if (!view) return [h("h1", {}, "There is no such view")];
  if (conditions.length) {
    const except = visit.query.getAll("except").filter((group) => !conditions.includes(group));
    const without = { where: null, except };
    const agree = () => {
      trust(conditions);
      show();
    };
    return [
      h("h1", {}, "This link has SQL in it"),
      card(
        "It would run in the database, as walback's role",
        conditions.map((condition) => h("pre", { tabindex: 0 }, condition)),
        div(
          "row",
          h("a", { class: "button", href: visit.link(without) }, "Go on without it"),
          h("button", { type: "button", click: agree }, "Run it"),
        ),
      ),
    ];
  }
  try {
    return [...(await view(visit)), curl(visit.commands)];
  } catch (error) {
    if (!(error instanceof Refusal && error.problem.code === "unauthorized")) {
      return [h("h1", {}, "That did not work"), inputs(visit), failure(error), curl(visit.commands)];
    }
    token.forget();
    return signIn(true);
  }
}

async function show() {
  leaving.abort();
  leaving = new AbortController();
  const visit = new Visit(location.hash, leaving.signal);
  main.setAttribute("aria-busy", "true");
  const children = await content(visit);
  if (visit.signal.aborted) return;
  const [focused, place] = [
    main.contains(document.activeElement) && document.activeElement?.id,
    `${visit.view}/${visit.id}`,
  ];
  main.replaceChildren(...nodes(children));
  main.setAttribute("aria-busy", "false");
  document.title = `${main.querySelector("h1")?.textContent} · walback`;
  leave.hidden = !token.get();
  document.querySelectorAll("nav a").forEach((link) => {
    if (link.getAttribute("data-views")?.split(" ").includes(visit.view)) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  });
  // Within one view the keyboard stays where it was.
  const kept = place === shown && focused ? document.getElementById(focused) : null;
  (document.getElementById("token") ?? kept ?? main).focus({ preventScroll: true });
  if (place !== shown) scrollTo(0, 0);
  shown = place;
}

async function feelPulse() {
  pulse.hidden = alerts.hidden = !token.get();
  if (pulse.hidden || document.hidden) return;
  try {
    /** @type {import("./documents").Status} */
    const status = await call("GET", "status");
    const troubles = status.problems.length + status.gaps.length + status.unprotected_tables.length;
    const isWell = status.state === "streaming" && status.current && !troubles;
    const words = `${status.database}: ${status.state}${status.current ? "" : ", behind"}${troubles ? `, ${count(troubles, "problem")}` : ""}`;
    pulse.replaceChildren(Object.assign(badge("", isWell ? "good" : "warn"), { textContent: words }));
    // Only news replaces them, or the keyboard would lose its place and a screen reader repeat itself.
    const notices = status.relapses.map(relapseNotice);
    if (notices.map((one) => one.textContent).join("") !== alerts.textContent) alerts.replaceChildren(...notices);
  } catch (error) {
    pulse.replaceChildren(badge("no answer", "bad"));
  }
}

async function start() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  linkFailure = null;
  if (code) {
    window.history.replaceState(null, "", "#/");
    try {
      token.set((await call("POST", "sign-in", { body: { code } })).token, false);
    } catch (error) {
      linkFailure = error;
    }
  }
  await show();
  await feelPulse();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function paint() {
  const name = localStorage.getItem(THEME) ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = name;
  theme.textContent = name === "dark" ? "Light theme" : "Dark theme";
}

theme.addEventListener("click", () => {
  const isDark = document.documentElement.dataset.theme !== "dark";
  if (isDark === prefersDark.matches) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, isDark ? "dark" : "light");
  paint();
});
leave.addEventListener("click", () => {
  token.forget();
  targets.clear();
  start();
});
skip.addEventListener("click", () => main.focus());
prefersDark.addEventListener("change", paint);
addEventListener("hashchange", start);
setInterval(feelPulse, PULSE_MILLISECONDS);
paint();
start();
