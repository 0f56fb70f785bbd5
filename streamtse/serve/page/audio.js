// Decoding, PCM, WAV files and the microphone.

export const MODEL_RATE = 16000;
export const WAV_HEADER_BYTES = 44;

/** Return a file's audio as mono samples. They are for drawing and streaming, not for uploading. */
export async function decode(blob) {
  const context = new OfflineAudioContext(1, 1, MODEL_RATE);
  const audio = await context.decodeAudioData(await blob.arrayBuffer());
  const mono = new Float32Array(audio.length);
  for (let channel = 0; channel < audio.numberOfChannels; channel++) {
    audio.getChannelData(channel).forEach((x, i) => (mono[i] += x / audio.numberOfChannels));
  }
  return mono;
}

export function toPcm(samples) {
  return Int16Array.from(samples, (x) => Math.max(-32768, Math.min(32767, Math.round(x * 32768))));
}

/** Make a mono 16-bit WAV file from blocks of PCM. */
export function wav(blocks, rate) {
  const data = new Blob(blocks);
  const words = (...values) => new Uint32Array(values);
  const format = words(16, 0x10001, rate, 2 * rate, 0x100002);
  const header = ["RIFF", words(36 + data.size), "WAVEfmt ", format, "data", words(data.size)];
  return new Blob([...header, data], { type: "audio/wav" });
}

/** Run `release` when `signal` aborts. If it already has, run it now and throw. */
export function releaseOn(signal, release) {
  if (signal.aborted) release();
  signal.throwIfAborted();
  signal.addEventListener("abort", release);
}

/** Return an audio context that is closed when `signal` aborts. */
export function openContext(signal) {
  const context = new AudioContext({ latencyHint: "interactive" });
  releaseOn(signal, () => context.close());
  return context;
}

/** Return the microphone as a node. It is on until `signal` aborts, even if that comes first. */
export async function openMicrophone(context, signal, onLost) {
  // The browser's own clean-up would fight the model.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  let stream;
  try {
    stream = await navigator.mediaDevices.getUserMedia({ audio });
  } catch {
    throw new Error("This needs a microphone, your permission, and HTTPS or localhost.");
  }
  releaseOn(signal, () => stream.getTracks().forEach((track) => track.stop()));
  stream.getTracks()[0].onended = onLost;
  return context.createMediaStreamSource(stream);
}

/** Return a node that calls `onBlock(samples, firstFrame)` with its input, in mono. */
export async function openCapture(context, signal, onBlock) {
  await context.audioWorklet.addModule("capture.js");
  const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const node = new AudioWorkletNode(context, "capture", options);
  node.port.onmessage = ({ data }) => signal.aborted || onBlock(data.samples, data.frame);
  return node;
}
