// A sample from the microphone.

const MOST_SECONDS = 30; // The server keeps no more.
// Call processing changes a voice, and the model would copy the change.
const UNPROCESSED = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
const REFUSALS = {
  NotAllowedError: "The browser was not allowed to use the microphone. Allow it for this page, or choose a file.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
};

/** Records until `signal` aborts or time is up, and gives a Blob. `onSecond` hears the seconds so far. */
export async function record(signal, onSecond) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow recording only on HTTPS or localhost. Choose a file.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: UNPROCESSED }).catch((error) => {
    throw new Error(REFUSALS[error.name] ?? "The microphone could not be started. Choose a file.");
  });
  let timer;
  try {
    const recorder = new MediaRecorder(stream, { audioBitsPerSecond: 128_000 });
    const recorded = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
    let seconds = 0;
    recorder.start();
    onSecond(seconds);
    timer = setInterval(() => (++seconds < MOST_SECONDS ? onSecond(seconds) : recorder.stop()), 1000);
    if (signal.aborted) recorder.stop();
    signal.addEventListener("abort", () => recorder.stop());
    return await recorded;
  } finally {
    clearInterval(timer);
    for (const track of stream.getTracks()) track.stop();
  }
}
