// A second person's approval of a plan.

import { confirmed, div } from "./dom.js";
import { carried, listed, locks, writerWait } from "./judgement.js";
import { action } from "./parts.js";
import { call, go, member } from "./visit.js";
import { count, counts } from "./words.js";

/** @typedef {import("./documents").Plan} Plan */

/**
 * What someone must have seen before saying yes to a plan.
 * @type {(plan: Plan) => import("./dom.js").Child[]}
 */
export const effects = (plan) => [
  listed(
    "Rows",
    plan.tables.map((one) => `${one.table}: ${counts(one)}`),
  ),
  listed("Migrations", plan.selected.migrations),
  listed("Schema", plan.schema.steps),
  listed("Later writes come back into", carried(plan)),
  locks(plan),
  writerWait(plan),
  plan.conflicts.overwritten > 0 &&
    div("notice bad", `It overwrites later writes to ${count(plan.conflicts.overwritten, "row")}.`),
  plan.cascaded.count > 0 && div("notice bad", `It also undoes ${count(plan.cascaded.count, "later transaction")}.`),
];

/**
 * Whether the visitor must wait for an approval, what to do about it, and the button that gives one.
 * @param {import("./visit.js").Visit} visit
 * @param {Plan} plan
 * @returns {Promise<{isAwaited: boolean, advice: HTMLElement | null, buttons: HTMLButtonElement[]}>}
 */
export async function approval(visit, plan) {
  /** @type {import("./documents").Caller} */
  const { name, role, requires_approval: isRequired } = await call("GET", "caller", { signal: visit.signal });
  if (!isRequired || plan.error) return { isAwaited: false, advice: null, buttons: [] };
  const path = `${member("plans", plan.id)}/approve`;
  visit.mention("POST", path);
  const approve = async () => {
    if (!(await confirmed(`Approve this as ${name}?`, `Approve plan ${plan.id}`, ...effects(plan)))) return;
    await call("POST", path);
    go(visit.link({ approved: name }));
  };
  const isAwaited = plan.approvals.every(({ by }) => by === name);
  const [hasApproved, isOwn] = [plan.approvals.some(({ by }) => by === name), plan.created_by === name];
  let advice = "It executes only once a second person has approved it.";
  if (hasApproved) advice = "You have approved it. Someone else must execute it.";
  if (isOwn) advice = "You made this plan. Send its address to someone else, to approve it.";
  const button = Object.assign(action("Approve…", "primary", approve), { id: "approve" });
  return {
    isAwaited,
    advice: isAwaited ? div("notice warn", advice) : null,
    buttons: isOwn || hasApproved || role === "viewer" ? [] : [button],
  };
}
