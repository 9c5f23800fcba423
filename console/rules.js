// The standing rules, and the form that replaces them.

import { card, div, form, h, span, table } from "./dom.js";
import { attempt } from "./parts.js";
import { Refusal, call, go } from "./visit.js";
import { RULE_EFFECTS } from "./words.js";

const EXAMPLE = `leave_alone = ["audit_log"]
delta = ["account.balance"]
merge = ["account.settings"]
touch = ["updated_at"]`;

/**
 * Selects the line that an error names.
 * @type {(editor: HTMLTextAreaElement, error: unknown) => void}
 */
function pointAt(editor, error) {
  const line = error instanceof Refusal && Number(/line (\d+)$/.exec(error.problem.title)?.[1]);
  if (!line) return;
  const lines = editor.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  editor.focus();
  editor.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
}

/** @param {import("./visit.js").Visit} visit */
export async function rules(visit) {
  /** @type {import("./documents").StandingRules} */
  const standing = await visit.get("rules");
  visit.mention("PUT", "rules", { text: standing.text || EXAMPLE });
  const editor = h("textarea", { id: "rules", rows: 12, spellcheck: "false", placeholder: EXAMPLE }, standing.text);
  const [save, said] = [
    h("button", { class: "primary", id: "rules-save" }, "Save the rules"),
    h("span", { class: "faint", role: "status" }),
  ];
  editor.addEventListener("input", () => said.replaceChildren("Not saved yet."));
  const submit = () =>
    attempt(save, async () => {
      try {
        await call("PUT", "rules", { body: { text: editor.value } });
      } catch (error) {
        pointAt(editor, error);
        throw error;
      }
      if (!visit.signal.aborted) go(visit.link({}));
    });
  const rows = [...standing.rules]
    .sort((one, other) => one.line - other.line)
    .map(({ line, name, kind }) => [span("faint", line), h("code", {}, name), RULE_EFFECTS[kind]]);
  return [
    h("h1", {}, "Rules"),
    h("p", { class: "faint" }, "Every undo that is previewed from now on applies them, and its plan names them."),
    div(
      "columns",
      form("card", submit, h("label", { class: "field" }, "In TOML; empty for none", editor), div("row", save, said)),
      card("In force", rows.length ? table(["Line", "For", "Effect"], rows) : span("faint", "There is no rule.")),
    ),
  ];
}
