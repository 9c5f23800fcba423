// A job's progress and outcome, kept up to date while it runs.

import { div, h, nodes, span } from "./dom.js";
import { conflicts, omissions } from "./judgement.js";
import { action, badge, failure, problem, sentence, warnings, xidLinks } from "./parts.js";
import { remedy } from "./remedy.js";
import { Refusal, address, call, member } from "./visit.js";
import { count, number } from "./words.js";

/** @typedef {import("./documents").Job} Job */
/** @typedef {import("./visit.js").Visit} Visit */

const POLL_MILLISECONDS = 250;

/** @type {(job: Job) => import("./dom.js").Child} */
function verdict(job) {
  const work =
    count(job.rows, "row") + (job.schema.steps.length ? ` and ${count(job.schema.steps.length, "schema object")}` : "");
  const where = job.transactions.xids.length > 0 && [" in transaction ", ...xidLinks(job.transactions.xids)];
  if (job.error?.code === "outcome_unknown") return "It is not known whether it committed.";
  if (job.error)
    return job.committed
      ? ["It stopped part way, after it had committed", ...(where || []), "."]
      : "Nothing was changed.";
  if (job.redo && job.kind === "execute")
    return `It applied ${count(job.redo.applied, "transaction")} to ${job.redo.target}, up to LSN ${job.redo.to_lsn}.`;
  return job.kind === "dry-run"
    ? `It wrote ${work} and rolled back. Nothing was changed.`
    : [`It repaired ${work}`, ...(where || []), "."];
}

/**
 * Calls `ended` once the job is over.
 * @type {(visit: Visit, job: Job, ended: (job: Job) => void, known?: string[]) => HTMLElement}
 */
export function jobPanel(visit, first, ended, known = []) {
  const [state, said, bar, rest] = [
    span(""),
    h("p", { role: "status" }),
    h("progress", { "aria-label": "Progress" }),
    div("stack"),
  ];
  const path = member("jobs", first.id);
  const cancel = action("Cancel the job", "", () => call("POST", `${path}/cancel`));
  const title = h("h2", {}, `${sentence(first.kind.replace("-", " "))}, job ${first.id}`);
  const panel = h(
    "section",
    { class: "card", id: "job" },
    div("row", title, state, span("grow"), cancel),
    bar,
    said,
    rest,
  );
  const show = (/** @type {Job} */ job) => {
    const { phase, rows_done: done, rows_total: total } = job.progress;
    state.replaceChildren(badge(job.state === "finished" ? (job.outcome ?? job.state) : job.state));
    if (total) Object.assign(bar, { max: total, value: done });
    if (job.state === "running") {
      said.textContent = sentence(phase) + (total ? `: ${number(done)} of ${count(total, "row")}` : "");
      rest.replaceChildren();
      return;
    }
    [bar, cancel].forEach((part) => part.remove());
    said.replaceChildren(...nodes([job.kind !== "preview" && verdict(job)]));
    const news = warnings(job.warnings.filter((text) => !known.includes(text)));
    const findings = job.error
      ? [problem(job.error), remedy(job), news, conflicts(job, job.conflicts.sample, null)]
      : [news, job.outcome === "partial" && omissions(job)];
    rest.replaceChildren(...nodes(findings));
    rest.hidden = !rest.hasChildNodes();
    ended(job);
  };
  const watch = async (/** @type {Job} */ job) => {
    show(job);
    while (job.state === "running" && !visit.signal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
      try {
        job = await call("GET", path, { signal: visit.signal });
        show(job);
      } catch (error) {
        // The job goes on, or is taken up again, once `serve` is back.
        rest.replaceChildren(failure(error));
        if (!(error instanceof Refusal && error.problem.code === "serve_unreachable")) return;
      }
    }
  };
  watch(first);
  return panel;
}

/**
 * A preview on its way to its plan. Any other job is shown with its plan.
 * @param {Visit} visit
 */
export async function jobs(visit) {
  /** @type {Job} */
  const job = await visit.get(member("jobs", visit.id));
  const onward = (/** @type {Job} */ { id, kind, plan }) => {
    if (plan && !visit.signal.aborted)
      location.replace(address(`#/${member("plans", plan)}`, { job: kind === "preview" ? null : id }));
  };
  onward(job);
  return [
    h("h1", {}, job.kind === "preview" ? "Making a plan" : `Job ${job.id}`),
    !job.plan && jobPanel(visit, job, onward),
  ];
}
