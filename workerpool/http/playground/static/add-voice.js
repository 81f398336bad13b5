// The dialog that adds a voice, from a file or the microphone.

import * as api from "./api.js";
import { $, setText } from "./dom.js";
import { record } from "./recorder.js";

export class AddVoice {
  #sample = null;
  #recording = null;
  #sending = null;
  #onChange;

  constructor({ onOpen, onChange }) {
    this.#onChange = onChange;
    $("open-add-voice").addEventListener("click", () => {
      onOpen();
      $("voice-dialog").showModal();
    });
    $("cancel-voice").addEventListener("click", () => $("voice-dialog").close());
    $("voice-dialog").addEventListener("close", () => this.#clear());
    $("choose-file").addEventListener("click", () => $("sample-file").click());
    $("sample-file").addEventListener("change", () => this.#useFile($("sample-file").files[0]));
    $("record").addEventListener("click", () => (this.#recording ? this.#recording.abort() : this.#record()));
    $("voice-name").addEventListener("input", () => this.#offerToReplace(false));
    $("voice-form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
  }

  get #name() {
    return $("voice-name").value.trim();
  }

  /** Only the server knows for sure that a name is taken, so the offer follows its refusal. */
  #offerToReplace(on) {
    $("replace-choice").hidden = !on;
    $("replace").checked = false;
  }

  #useFile(file) {
    if (!file) return;
    this.#use(file, file.name);
    this.#offerToReplace(false);
    $("voice-name").value ||= file.name.replace(/\.[^.]*$/, "").slice(0, $("voice-name").maxLength);
  }

  #use(sample, label) {
    const player = $("sample-player");
    this.#sample = sample;
    setText($("sample-name"), label);
    setText($("voice-error"), "");
    player.pause();
    URL.revokeObjectURL(player.src);
    player.hidden = !sample || /\.pt$/i.test(label); // A voice prompt has no sound to play.
    if (!player.hidden) player.src = URL.createObjectURL(sample);
  }

  async #record() {
    this.#recording = new AbortController();
    this.#use(null, "Waiting for the microphone");
    this.#showRecording(true);
    try {
      const sample = await record(this.#recording.signal, (second) => setText($("sample-name"), `Recording: ${second} s`));
      this.#use(sample, "Your recording");
      if (!$("voice-dialog").open) this.#clear();
    } catch (error) {
      this.#use(null, "No sample yet");
      setText($("voice-error"), error.message);
    }
    this.#recording = null;
    this.#showRecording(false);
  }

  #showRecording(on) {
    setText($("record"), on ? "Stop recording" : "Record");
    $("record").classList.toggle("recording", on);
    $("choose-file").disabled = $("add-voice").disabled = on;
  }

  async #send() {
    const name = this.#name;
    const voice = { name, sample: this.#sample, consent: $("consent-statement").textContent, replace: $("replace").checked };
    const { signal } = (this.#sending = new AbortController());
    $("add-voice").disabled = true;
    try {
      if (!voice.sample) throw new Error("Choose a file or record a sample first.");
      const { replaced } = await api.addVoice(voice, signal);
      $("voice-dialog").close();
      const old = replaced ? ` The old one is kept in the voice folder, under ${replaced}.` : "";
      setText($("voice-note"), `Added ${name}. Choose it for a speaker.${old}`);
    } catch (error) {
      if (signal.aborted) setText($("voice-note"), `Cancelled. If all of the sample had been sent, the server may have ${name}.`);
      else this.#showRefusal(name, error);
    }
    $("add-voice").disabled = false;
    this.#onChange();
  }

  #showRefusal(name, error) {
    const taken = error.cause === "name_taken";
    // The offer is for the name that was refused, and the field may have changed since.
    this.#offerToReplace(taken && name === this.#name);
    setText($("voice-error"), taken ? `There is a voice called ${name}. Choose another name, or replace it.` : error.message);
  }

  /** However the dialog closes, an upload stops, and leave to replace a voice is forgotten. */
  #clear() {
    this.#sending?.abort();
    this.#recording?.abort();
    $("voice-form").reset();
    this.#use(null, "No sample yet");
    this.#offerToReplace(false);
  }
}
