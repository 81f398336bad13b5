// Asks the server who could be speaking in a text.

import * as api from "./api.js";

const MOST_SPEAKERS = 4;
let last = {};

/** `labels` are speakers for certain, and `names` are if they get a voice. `voice` is any that the model can use. */
export async function findLabels(text, voice) {
  if (!text.trim()) return { labels: [], names: [] };
  if (last.text === text) return last.found;
  const { labels = [], names = [] } = await api.script({ text }).catch(async (error) => {
    // The server refuses a dialogue if it has too few voices to cast it. With one voice for all, it can.
    const reply = await api.script({ text, voice: Array(MOST_SPEAKERS).fill(voice) }).catch(() => Promise.reject(error));
    return { labels: [...new Set(reply.turns.map((turn) => turn.speaker))] };
  });
  last = { text, found: { labels, names } };
  return last.found;
}

/** Whether to take the names for speakers, until the user says. */
export const looksLikeDialogue = ({ labels, names }) => !labels.length && names.length > 1 && names.length <= MOST_SPEAKERS;
