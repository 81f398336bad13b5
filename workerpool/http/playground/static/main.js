// Joins the parts of the page.

import { AddVoice } from "./add-voice.js";
import * as api from "./api.js";
import { Cast } from "./cast.js";
import { CodeCard } from "./code.js";
import { Deck } from "./deck.js";
import { $, element, setText } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { askForKeyWhenNeeded } from "./key.js";
import { Previews } from "./preview.js";
import { Settings } from "./settings.js";
import { watchServer } from "./strip.js";

let errorSource;
let latestVoices;
const request = () => ({ text: $("text").value, voice: cast.voice, ...settings.options });

const code = new CodeCard();
const settings = new Settings(refresh);
const previews = new Previews(showError);
const deck = new Deck({ onError: showError, onPlay: () => previews.stop() });
const cast = new Cast((voice, button) => {
  showError("");
  deck.pause();
  previews.toggle(voice, button);
});
new AddVoice({ onOpen: silence, onAdded: loadVoices });

function showError(message, source) {
  errorSource = source;
  setText($("error"), message);
}

function refresh() {
  cast.follow($("text").value);
  code.show(request());
}

function silence() {
  deck.pause();
  previews.stop();
}

function stop() {
  deck.stop();
  previews.stop();
}

function speak() {
  if ($("speak").disabled || !$("settings").reportValidity()) return;
  if (!$("text").value.trim()) {
    $("text").focus();
    return showError("Type some text first.");
  }
  showError("");
  refresh();
  deck.speak(request());
  $("deck").scrollIntoView({ block: "nearest" });
}

async function loadVoices(added) {
  // The list changes once the model is known, so a late answer to an earlier call must not win.
  const asked = (latestVoices = api.voices());
  const voices = await asked;
  if (asked !== latestVoices && !added) return;
  cast.setVoices(voices, added);
  previews.forget();
  refresh();
}

async function meetServer() {
  try {
    await loadVoices();
    setText($("model"), await api.model());
    if (errorSource === meetServer) showError(""); // A request may have failed meanwhile.
  } catch (error) {
    showError(error.message, meetServer);
  }
}

for (const [name, text] of Object.entries(EXAMPLES)) {
  const chip = element("button", { type: "button", className: "chip" }, name);
  chip.addEventListener("click", () => {
    $("text").value = text;
    refresh();
  });
  $("examples").append(chip);
}
for (const form of [$("request"), $("settings")]) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    speak();
  });
}
$("request").addEventListener("input", refresh);
$("stop").addEventListener("click", stop);
$("another").addEventListener("click", () => {
  settings.drawSeed();
  speak();
});
document.addEventListener("keydown", (event) => {
  if (event.isComposing || event.repeat || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    speak();
  }
});

$("text").value ||= EXAMPLES.Dialogue;
refresh();
askForKeyWhenNeeded(() => {
  showError("");
  meetServer();
});
watchServer((status) => {
  $("speak").disabled = $("another").disabled = status !== "ok";
  if (status === "ok" || status === "loading") meetServer();
});
