// Work that a reload would lose: says so on the page, and asks before the page is left.

import { $, setText } from "./dom.js";

const warnings = new Map();

/** With no warning, it only asks before leaving. */
export function markUnsaved(work, warning = "") {
  warnings.set(work, warning);
  show();
}

export function markSaved(work) {
  warnings.delete(work);
  show();
}

function show() {
  setText($("unsaved"), [...new Set(warnings.values())].join(" ").trim());
}

addEventListener("beforeunload", (event) => {
  if (warnings.size) event.preventDefault();
});
