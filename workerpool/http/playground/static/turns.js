// Who will say what, as the server reads the script.

import { $, clock, element, setText } from "./dom.js";

const MOST_SHOWN = 200;

export function showTurns({ turns, warnings, estimated_seconds }) {
  const more = turns.length - MOST_SHOWN;
  $("turns").replaceChildren(...turns.slice(0, MOST_SHOWN).map(row));
  if (more > 0) $("turns").append(element("li", { className: "hint" }, `${more.toLocaleString()} more turns follow.`));
  setText($("estimate"), turns.length ? `About ${clock(Math.ceil(estimated_seconds))}` : "");
  setText($("warnings"), warnings.join(" "));
}

/** For a script that the server would refuse, or has not read. */
export const showNoTurns = (reason) => showTurns({ turns: [], warnings: [reason] });

function row({ speaker, voice, text }) {
  const who = element("span", { className: "hint" }, element("b", { dir: "auto" }, speaker), " ", element("bdi", {}, voice));
  return element("li", {}, who, element("span", { dir: "auto" }, text));
}
