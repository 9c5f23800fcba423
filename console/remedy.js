// The way past the refusal of a plan or a job.

import { card, div } from "./dom.js";
import { given } from "./forms.js";
import { action, copyable, preview } from "./parts.js";

/** @typedef {import("./documents").Judgement} Judgement */

/** @type {(judgement: Judgement) => HTMLElement | null} */
export function remedy({ error, remedy: request }) {
  if (!request || !error?.command) return null;
  const button = action("Preview this", "primary", () => preview(given(request)));
  return card(
    error.code === "migration_unclear"
      ? "If they are all its own, this takes them in"
      : "This gets past the refusal, and destroys no later data",
    copyable(error.command),
    // It lacks the backup's password.
    !request.from_copy && div("row", Object.assign(button, { id: "remedy" })),
  );
}
