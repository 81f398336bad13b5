// Who speaks in a script. The server has the last word: this only decides which voices to offer.

const MOST_SPEAKERS = 4;
const NUMBERED = /^[\s*_]*speaker[ _]*#?(\d{1,9})[\s*_]*[:：]/i;
const NAMED = /^[\s*_]*(\p{L}[\p{L}\p{M}\p{N}.'’-]{0,19}(?: [\p{L}\p{M}\p{N}.'’-]{1,20}){0,2})[*_]*[:：](?!\/\/|\d)/u;

/** The labels in order of first appearance, and whether they are names. Plain text has none. */
export function findSpeakers(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  const numbers = distinct(lines, NUMBERED, Number);
  if (numbers.length) return { labels: numbers.slice(0, MOST_SPEAKERS).map((n) => `Speaker ${Number(n)}`), named: false };
  const names = distinct(lines, NAMED, (name) => name.toLowerCase());
  const named = names.length > 1 && names.length <= MOST_SPEAKERS && NAMED.test(lines[0]);
  return { labels: named ? names : [], named };
}

function distinct(lines, pattern, identity) {
  const found = new Map();
  for (const line of lines) {
    const label = pattern.exec(line)?.[1];
    if (label && !found.has(identity(label))) found.set(identity(label), label);
  }
  return [...found.values()];
}
