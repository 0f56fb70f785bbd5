// Waveforms, as bars of peak level.

export const BARS = 160;
const QUIETEST_FULL_SCALE = 0.05; // so that a silent room is not drawn as a roar

export const peak = (samples) => samples.reduce((most, x) => Math.max(most, Math.abs(x)), 0);

export function bars(samples) {
  const step = samples.length / BARS;
  return Array.from({ length: BARS }, (_, i) => peak(samples.subarray(i * step, (i + 1) * step)));
}

/** Draw the bars `front` over the bars `back`, at one scale. */
export function draw(canvas, front = [], back = []) {
  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const { color, outlineColor } = getComputedStyle(canvas);
  const scale = (0.9 * height) / Math.max(QUIETEST_FULL_SCALE, ...front, ...back);
  for (const [levels, fill] of [
    [back, outlineColor],
    [front, color],
  ]) {
    pen.fillStyle = fill;
    levels.forEach((level, i) => {
      const size = Math.max(scale * level, 1);
      pen.fillRect((i * width) / BARS, (height - size) / 2, (0.7 * width) / BARS, size);
    });
  }
}
