// What the loaded model can do, and the controls that depend on it.

import { $, setText } from "./dom.js";

const ABILITIES = { recording: "Clones a voice from a recording", prompt: "Takes .pt voice files, and does not clone" };
const SAMPLES = {
  recording: "Use 10 to 30 seconds of one person speaking, with no music or noise.",
  prompt: "This model does not clone. Choose a .pt voice file that was made for it.",
};
const count = (list, noun) => `${list.length} ${noun}${list.length === 1 ? "" : "s"}`;

/** `accepts` is the kind of voice that can be added. Only Piper has none, and it has no diffusion to set either. */
export function showModel({ name, adapters, voices, own, accepts }, ready) {
  const facts = [count(voices, "voice"), adapters.length && count(adapters, "adapter"), ABILITIES[accepts] ?? "Does not clone"];
  setText($("model"), name);
  setText($("abilities"), ready ? facts.filter(Boolean).join(" · ") : "");
  setText($("sample-hint"), SAMPLES[accepts] ?? "");
  $("open-add-voice").hidden = !accepts;
  $("open-remove-voice").hidden = !ready || !own.length;
  $("record").hidden = accepts !== "recording";
  for (const field of document.querySelectorAll(".diffusion")) field.hidden = ready && !accepts;
}
