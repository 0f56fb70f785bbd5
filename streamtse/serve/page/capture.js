// Runs on the audio thread, and posts its input to the page in blocks.

const BLOCK_FRAMES = 512; // four render quanta: 11 ms at 48 kHz

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    samples = new Float32Array(BLOCK_FRAMES);
    filled = 0;

    process([[input]]) {
      if (!input) return true;
      this.samples.set(input, this.filled);
      this.filled += input.length;
      if (this.filled === BLOCK_FRAMES) {
        const frame = currentFrame + input.length - BLOCK_FRAMES;
        this.port.postMessage({ samples: this.samples, frame });
        this.filled = 0;
      }
      return true;
    }
  },
);
