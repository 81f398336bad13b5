// Joins the parts of the page.

import { AddVoice } from "./add-voice.js";
import * as api from "./api.js";
import { Cast } from "./cast.js";
import { CodeCard } from "./code.js";
import { Deck } from "./deck.js";
import { $, setText } from "./dom.js";
import { askForKeyWhenNeeded } from "./key.js";
import { findLabels } from "./labels.js";
import { showModel } from "./model.js";
import { wakeAudio } from "./player.js";
import { Previews } from "./preview.js";
import { offerToRemoveVoices } from "./remove-voice.js";
import { Script } from "./script.js";
import { Settings } from "./settings.js";
import { watchServer } from "./strip.js";
import { TakeList } from "./take-list.js";
import { Takes } from "./takes.js";
import { showNoTurns, showTurns } from "./turns.js";

const TYPING_MS = 300;

let ready = false;
let model; // Its name, adapters and voices, once the server has told them.
let meeting; // The latest call of `meetServer`.
let reading; // The timer of the latest reading of the script.
let errorSource;
let takeInCode; // The chosen take, until the next edit.

const request = () => ({ text: script.text, voice: cast.voice, ...settings.options });

const code = new CodeCard();
const script = new Script(edited);
const settings = new Settings(edited);
const previews = new Previews(showError);
const takes = new Takes();
const deck = new Deck({ onPlay: () => previews.stop(), isAnyBeingMade: () => takes.beingMade.length > 0 });
const cast = new Cast({
  onChange: edited,
  onPreview(voice, button) {
    showError("");
    deck.pause();
    previews.toggle({ voice, lora: settings.options.lora }, button);
  },
});
const takeList = new TakeList(takes, deck, {
  onError: showError,
  onChoose(take) {
    wakeAudio();
    settings.options = take.request;
    takeInCode = take;
    showCode();
  },
  async onReuse({ request }) {
    script.replace(request.text);
    settings.options = request;
    await castScript().catch(() => {}); // The reading of the script shows the cause.
    cast.voice = request.voice;
  },
});

function showError(message, source) {
  errorSource = source;
  setText($("error"), message);
}

function showCode() {
  code.show(takeInCode?.request ?? request(), takeInCode ? `Take ${takeInCode.number}` : "The next take");
}

function edited() {
  takeInCode = null;
  showCode();
  readSoon(TYPING_MS);
}

function readSoon(ms) {
  clearTimeout(reading);
  const timer = (reading = setTimeout(async () => {
    if (!ready || !model) return showNoTurns("");
    try {
      await castScript();
      const read = script.text.trim() ? await api.script(request()) : { turns: [], warnings: [] };
      if (timer === reading) showTurns(read);
    } catch (error) {
      if (timer === reading) showNoTurns(error.message);
    }
  }, ms));
}

/** Brings the cast up to date with the text, also if that changes meanwhile. */
async function castScript() {
  const { text } = script;
  const found = await findLabels(text, model?.own[0] ?? model?.voices[0]);
  if (text !== script.text) return castScript();
  cast.setLabels(found);
  showCode();
}

async function speak() {
  if ($("speak").disabled) return;
  if ($("seed").checkVisibility() && !$("seed").reportValidity()) return;
  if (!script.text.trim()) {
    $("text").focus();
    return showError("Type some text first.");
  }
  showError("");
  wakeAudio();
  try {
    await (model ? meeting : meetServer());
    await castScript();
    const take = takes.make(request());
    take.addEventListener("change", () => take.error && showError(take.error));
    takeList.choose(take);
    $("deck").scrollIntoView({ block: "nearest" });
  } catch (error) {
    showError(error.message);
  }
}

function silence() {
  deck.pause();
  previews.stop();
}

/** Stops the chosen take. Only if that is at rest does it stop the others that are being made. */
function stop() {
  for (const take of deck.isBusy ? [takeList.chosen] : takes.beingMade) take.stop();
  silence();
}

/** The lists change once the model is known, so a late answer to an earlier call must not win. */
function meetServer() {
  const current = Promise.all([api.models(), api.voices()]).then(
    ([[name, ...adapters], voices]) => {
      if (current !== meeting) return meeting;
      model = { name, adapters, ...voices };
      showModel(model, ready);
      cast.setVoices(model);
      settings.adapters = adapters;
      previews.forget();
      if (errorSource === meetServer) showError(""); // A request may have failed meanwhile.
      showCode();
      readSoon(0);
    },
    (error) => (current === meeting ? showError(error.message, meetServer) : meeting),
  );
  return (meeting = current);
}

for (const form of [$("request"), $("settings")]) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    speak();
  });
}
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
takes.addEventListener("change", () => {
  if (!takes.list.includes(takeInCode)) takeInCode = null;
  showCode();
  deck.showStop();
});

new AddVoice({ onOpen: silence, onChange: meetServer });
offerToRemoveVoices(meetServer);
askForKeyWhenNeeded(() => {
  showError("");
  meetServer();
});
showCode();
watchServer((status) => {
  ready = status === "ok";
  $("speak").disabled = $("another").disabled = !ready;
  if (ready || status === "loading") meetServer();
});
