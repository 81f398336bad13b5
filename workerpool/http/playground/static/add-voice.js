// The dialog that adds a voice, from a file or the microphone.

import * as api from "./api.js";
import { $, setText } from "./dom.js";
import { record } from "./recorder.js";

export class AddVoice {
  #sample = null;
  #recording = null;
  #onAdded;

  constructor({ onOpen, onAdded }) {
    this.#onAdded = onAdded;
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
    $("add-voice").disabled = true;
    try {
      if (!this.#sample) throw new Error("Choose a file or record a sample first.");
      const added = await api.addVoice(name, this.#sample, $("consent-statement").textContent, $("replace").checked);
      await this.#onAdded(name);
      $("voice-dialog").close();
      setText($("voice-note"), added.replaced ? `The old ${name} is kept in the voice folder, under ${added.replaced}.` : "");
    } catch (error) {
      const taken = error.cause === "name_taken";
      if (taken) this.#offerToReplace(true);
      setText($("voice-error"), taken ? `There is a voice called ${name}. Choose another name, or replace it.` : error.message);
    }
    $("add-voice").disabled = false;
  }

  #clear() {
    this.#recording?.abort();
    $("voice-form").reset();
    this.#use(null, "No sample yet");
    this.#offerToReplace(false);
  }
}
