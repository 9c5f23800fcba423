// Why a plan or a job was refused, and the way past that.

import { card, div, h } from "./dom.js";
import { given } from "./forms.js";
import { listed } from "./judgement.js";
import { action, copyable, preview, problem } from "./parts.js";

/** @typedef {import("./documents").Judgement} Judgement */

/**
 * The API gives the unclear transactions only in the error's detail, in groups by what they did.
 * @type {(error: import("./documents").Problem) => import("./dom.js").Child}
 */
export function refusal(error) {
  const [sure, groups] = error.detail?.split("; candidates for the rest: ") ?? [];
  if (error.code !== "migration_unclear" || !groups) return problem(error);
  const hint = "take them in if they are its own; under Options you can leave out any that is not";
  return [
    problem({ ...error, detail: sure, hint }),
    h("section", { class: "card" }, listed("Unclear transactions, by what they did", groups.split("; "))),
  ];
}

/** @type {(judgement: Judgement) => HTMLElement | null} */
export function remedy({ error, remedy: request }) {
  if (!request || !error?.command) return null;
  const button = action("Preview this", "primary", () => preview(given(request)));
  return card(
    "This gets past the refusal, and destroys no later data",
    copyable(error.command),
    // It lacks the backup's password.
    !request.from_copy && div("row", Object.assign(button, { id: "remedy" })),
  );
}
