// A plan with its conflicts and policies, and the buttons that run it.

import { card, confirmed, div, field, form, h, span, table } from "./dom.js";
import { jobPanel } from "./jobs.js";
import { conflictCount, conflicts, listed, locks, writes } from "./judgement.js";
import { action, attempt, badge, pager, preview, problem, sentence, warnings, when, xidLinks } from "./parts.js";
import { call, go, member } from "./visit.js";
import { count, counts, flags, number } from "./words.js";

/** @typedef {import("./documents").Plan} Plan */
/** @typedef {import("./documents").Job} Job */
/** @typedef {import("./visit.js").Visit} Visit */

const LISTS = Object.entries({
  delta: ["Keep later differences in", "table.column"],
  fill: ["Fill for later rows", "table.column=SQL"],
  renumber: ["Renumber", "table"],
});
const SWITCHES = Object.entries({
  skip_irreversible: "Leave out what cannot be reversed",
  keep_version_row: "Keep the migration tool's version row",
  columns_last: "Let restored columns come last",
  no_dependents: "Leave out the changes that depend on the selected ones",
});

/**
 * A plan's request without what is unset.
 * @type {(request: Record<string, unknown>) => Record<string, unknown>}
 */
function given(request) {
  const isSet = (/** @type {unknown} */ value) =>
    value instanceof Object ? Object.keys(value).length > 0 : value !== null && value !== false;
  return Object.fromEntries(
    Object.entries(request).filter(([name, value]) => isSet(value) && `${name}=${value}` !== "set_aside=change"),
  );
}

/**
 * The policies and options, which make a new plan.
 * @type {(plan: Plan) => HTMLElement}
 */
function choices({ request, policies, error }) {
  const radios = policies.map(({ policy, effect }) =>
    h(
      "label",
      { class: "choice" },
      h("input", { type: "radio", name: "on_conflict", value: policy, checked: policy === request.on_conflict }),
      h("strong", {}, policy),
      span("", sentence(effect)),
    ),
  );
  const lists = LISTS.map(([name, [label, placeholder]]) =>
    [.../** @type {string[]} */ (request[name]), ""].map((value) => field(label, { name, placeholder, value })),
  );
  const options = div(
    "stack",
    div(
      "fields",
      lists,
      field("Commit every … rows", {
        name: "batch_rows",
        type: "number",
        min: 1,
        value: String(request.batch_rows ?? ""),
      }),
      field("Hold locks at most", {
        name: "max_lock_time",
        placeholder: "5s",
        value: String(request.max_lock_time ?? ""),
      }),
    ),
    div(
      "row",
      SWITCHES.map(([name, label]) =>
        h("label", {}, h("input", { type: "checkbox", name, checked: request[name] === true }), ` ${label}`),
      ),
    ),
  );
  const again = h("button", { class: error ? "primary" : "", id: "again" }, "Preview again");
  const submit = (/** @type {FormData} */ data) =>
    attempt(again, () =>
      preview(
        given({
          ...request,
          ...Object.fromEntries(LISTS.map(([name]) => [name, data.getAll(name).filter(Boolean)])),
          ...Object.fromEntries(SWITCHES.map(([name]) => [name, data.has(name)])),
          on_conflict: data.get("on_conflict") ?? request.on_conflict,
          batch_rows: Number(data.get("batch_rows")) || null,
          max_lock_time: data.get("max_lock_time") || null,
        }),
      ),
    );
  return form(
    "card",
    submit,
    h("h2", { id: "policies" }, radios.length ? "What should win?" : "Options"),
    radios.length > 0 && h("fieldset", { "aria-labelledby": "policies" }, radios),
    radios.length ? h("details", {}, h("summary", {}, "More options"), options) : options,
    div("row", again),
  );
}

/** @type {(visit: Visit, plan: Plan) => HTMLButtonElement[]} */
function runners(visit, plan) {
  const start = async (/** @type {string} */ kind) => {
    const job = await call("POST", `${member("plans", plan.id)}/${kind}`);
    go(visit.link({ job: job.id }));
  };
  const dryRun = async () => {
    const why = h(
      "p",
      {},
      "A dry run changes nothing, but it takes the same locks as the real one and holds them as long.",
    );
    if (!plan.locks.length || (await confirmed("Run it and roll back?", "Dry run", why, locks(plan))))
      await start("dry-run");
  };
  const execute = async () => {
    const database = plan.redo?.target ?? `the live database ${(await call("GET", "status")).database}`;
    const sure = await confirmed(
      `Write ${count(plan.rows, "row")} to ${database}?`,
      `Execute plan ${plan.id}`,
      listed(
        "Rows",
        plan.tables.map((one) => `${one.table}: ${counts(one)}`),
      ),
      listed("Schema", plan.schema.steps),
      locks(plan),
      plan.conflicts.overwritten > 0 &&
        div("notice bad", `It overwrites later writes to ${count(plan.conflicts.overwritten, "row")}.`),
      plan.cascaded.count > 0 &&
        div("notice bad", `It also undoes ${count(plan.cascaded.count, "later transaction")}.`),
      !plan.redo &&
        h(
          "p",
          { class: "faint" },
          `Conflicts are judged again as it runs, under the policy ${plan.request.on_conflict}.`,
        ),
    );
    if (sure) await start("execute");
  };
  const buttons = [action("Dry run", "", dryRun), action("Execute…", "danger", execute)];
  return buttons.map((button, at) =>
    Object.assign(button, { id: ["dry-run", "execute"][at], disabled: plan.outcome === "refused" }),
  );
}

/** @param {Visit} visit */
async function one(visit) {
  const path = member("plans", visit.id);
  /** @type {Plan} */
  const plan = await visit.get(path);
  /** @type {import("./documents").Page<import("./documents").Conflict>} */
  const found = conflictCount(plan)
    ? await visit.get(`${path}/conflicts`, { ...visit.pick(["cursor"]), limit: "10" })
    : { items: [], next_cursor: null };
  /** @type {Job[]} */
  const recent = (await call("GET", "jobs?limit=100", { signal: visit.signal })).items;
  const id = visit.query.get("job") ?? recent.find((job) => job.plan === plan.id && job.kind !== "preview")?.id;
  /** @type {Job | null} */
  const job = id ? await visit.get(member("jobs", id)) : null;
  // The stored request lacks the password of a target or a backup, so it cannot be sent again.
  const isRepeatable = plan.request.kind === "undo" && !plan.request.from_copy;
  if (isRepeatable) visit.mention("POST", "plans", given(plan.request));
  ["dry-run", "execute"].forEach((kind) => visit.mention("POST", `${path}/${kind}?wait=true`));

  const [buttons, { selected }] = [runners(visit, plan), plan];
  const [state, options] = [
    span("", badge(plan.outcome === "complete" ? "ready" : plan.outcome)),
    isRepeatable && choices(plan),
  ];
  const ended = (/** @type {Job} */ { committed, error }) => {
    if (!committed || error) return;
    [...buttons, options || null].forEach((part) => part?.remove());
    state.replaceChildren(badge("executed", "good"));
  };
  const what =
    plan.request.kind !== "undo"
      ? `${plan.request.kind} onto ${plan.request.target}`
      : `undo ${selected.transactions ? count(selected.transactions, "transaction") : ""}`;
  const head = div("row", h("h1", {}, `Plan ${plan.id}: ${what}`), state, span("grow"), buttons);
  // The buttons run the plan as it was previewed, which is no longer what the form says.
  if (options) {
    options.addEventListener("input", () => {
      buttons.forEach((button) => Object.assign(button, { disabled: true, title: "Preview again first" }));
      options.querySelector("#again")?.classList.add("primary");
    });
  }
  const body = div(
    "stack",
    conflicts(plan, found.items, pager(visit, found.next_cursor, "Next conflicts")),
    plan.policies.length > 0 && options,
    writes(plan),
    plan.policies.length === 0 && options,
  );
  const hint =
    plan.error?.code === "conflicts" && options && plan.policies.length
      ? "choose below what should win"
      : plan.error?.hint;
  return [
    head,
    h(
      "p",
      { class: "faint" },
      selected.first_time && ["Transaction ", ...xidLinks(selected.xids), ", committed ", when(selected.first_time)],
      selected.transactions > 1 && selected.last_time && [" to ", when(selected.last_time)],
      selected.first_time && ". ",
      "Previewed ",
      when(plan.created_at),
      ".",
    ),
    job?.plan === plan.id && jobPanel(visit, job, ended, plan.warnings),
    plan.error && problem({ ...plan.error, hint }),
    warnings(plan.warnings),
    body,
  ];
}

/** @param {Visit} visit */
export async function plans(visit) {
  if (visit.id) return one(visit);
  /** @type {[import("./documents").Page<Plan>, import("./documents").Page<Job>]} */
  const [page, jobs] = await Promise.all([
    visit.get("plans", { ...visit.pick(["cursor"]), limit: "20" }),
    visit.get("jobs", { limit: "20" }),
  ]);
  const link = (/** @type {string} */ collection, /** @type {string} */ id) =>
    h("a", { href: `#/${member(collection, id)}` }, id);
  const planRows = page.items.map(({ id, created_at: created, outcome, rows, request }) => [
    link("plans", id),
    when(created),
    badge(outcome === "complete" ? "ready" : outcome),
    number(rows),
    h("code", {}, request.target ? `redo onto ${request.target}` : flags(request.select).slice(0, 200)),
  ]);
  const jobRows = jobs.items.map((job) => [
    link("jobs", job.id),
    when(job.created_at),
    job.kind,
    job.plan && link("plans", job.plan),
    badge(job.state === "finished" ? (job.outcome ?? job.state) : job.state),
    number(job.rows),
  ]);
  return [
    h("h1", {}, "Plans"),
    h(
      "section",
      { class: "card" },
      planRows.length
        ? table(["Plan", "Previewed", "Preview", "Rows", "Selection"], planRows)
        : span("faint", "There is no plan yet. Find the damage on the timeline, and preview its undo."),
      pager(visit, page.next_cursor, "Older"),
    ),
    jobRows.length > 0 && card("Latest jobs", table(["Job", "Started", "Kind", "Plan", "Outcome", "Rows"], jobRows)),
  ];
}
