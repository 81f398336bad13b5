// When playback can start, so that it does not run dry before the end.

const LEAD_SECONDS = 0.35;
const SAFETY = 0.9; // Count on this much of the pace seen so far.
const FRAMES_A_SECOND = 7.5;
const PAUSE = /(?:\[pause|<break time=)[ "']*([\d.]+) ?(m?)s/gi;

/** A generous length for a request's audio: a frame for each byte, which is about twice what speech takes. */
export function longestSeconds({ text, speed = 1, max_seconds = Infinity }) {
  const pauses = [...text.matchAll(PAUSE)].reduce((sum, [, n, milli]) => sum + (Number(n) || 0) / (milli ? 1000 : 1), 0);
  const frames = new TextEncoder().encode(text).length + 1;
  return Math.min(frames / FRAMES_A_SECOND + pauses, max_seconds) / speed;
}

/**
 * The seconds of audio to hold before playing, when `made` seconds exist and come at `pace` a second.
 * Below real time, the rest takes longer to make than to play, and the buffer has to cover the difference.
 */
export function secondsToHold(pace, made, longest) {
  if (!pace) return Infinity;
  const rest = made <= longest ? longest - made : made;
  return LEAD_SECONDS + rest * Math.max(0, 1 / (SAFETY * pace) - 1);
}
