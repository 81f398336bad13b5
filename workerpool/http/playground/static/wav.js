/** A WAV file of 16-bit mono samples. */
export function wavFile(samples, rate) {
  const size = samples.byteLength;
  const u16 = (...values) => Uint16Array.from(values);
  const u32 = (...values) => Uint32Array.from(values);
  const format = ["fmt ", u32(16), u16(1, 1), u32(rate, 2 * rate), u16(2, 16)];
  return new Blob(["RIFF", u32(36 + size), "WAVE", ...format, "data", u32(size), samples], { type: "audio/wav" });
}
