// Draws a take as bars: played, made, and still to come.

const PITCH = 5; // CSS pixels from bar to bar.
const BAR = 3;
const MOST_READ = 600; // Samples read for a bar, so that an hour draws as quickly as a second.
const QUIETEST = 300; // The scale follows the loudest bar, down to this.

/** `span` is the number of samples that the whole width stands for. */
export function drawWaveform(canvas, samples, position, span) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);

  const count = Math.floor(width / PITCH);
  const step = span / count;
  const levels = Array.from({ length: count }, (_, bar) => level(samples.subarray(bar * step, (bar + 1) * step)));
  const loudest = Math.max(QUIETEST, ...levels);
  // These properties hold the theme's colours, resolved for light or dark.
  const { color: played, caretColor: made, outlineColor: empty } = getComputedStyle(canvas);
  levels.forEach((value, bar) => {
    const tall = Math.max(BAR, (0.9 * height * value) / loudest);
    pen.fillStyle = bar * step < position ? played : bar * step < samples.length ? made : empty;
    pen.beginPath();
    pen.roundRect(bar * PITCH, (height - tall) / 2, BAR, tall, BAR / 2);
    pen.fill();
  });
}

function level(samples) {
  const stride = Math.ceil(samples.length / MOST_READ);
  let [sum, read] = [0, 0];
  for (let index = 0; index < samples.length; index += stride, read++) sum += samples[index] ** 2;
  return read ? Math.sqrt(sum / read) : 0;
}
