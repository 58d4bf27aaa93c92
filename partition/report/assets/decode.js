// The page's data, and how its numbers and devices are shown.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const number = (n) => n.toLocaleString("en-US", { maximumFractionDigits: 2 });
const dark = matchMedia("(prefers-color-scheme: dark)");
const ink = () => (dark.matches ? [255, 255, 255] : [0, 0, 0]);
const WIDTH = 640;

function bytes(n) {
  if (n < 0.5) return "-";
  const unit = Math.min(Math.floor(Math.log10(Math.max(n, 1)) / 3), 4);
  return unit ? `${(n / 1000 ** unit).toFixed(1)} ${" kMGT"[unit]}B` : `${Math.round(n)} bytes`;
}

async function unpack(text) {
  const packed = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const values = new Int32Array(await new Response(stream).arrayBuffer());
  for (let i = 1; i < values.length; i++) values[i] += values[i - 1];
  return values;
}

const unpackFloats = async (text) => new Float32Array((await unpack(text)).buffer);

// Steps of the golden angle keep neighbouring numbers apart in hue.
const colours = Array.from({ length: data.devices }, (_, device) =>
  [0, 8, 4].map((shift) => {
    const k = (shift + device * 0.382 * 12) % 12;
    return Math.round(255 * (0.62 - 0.24 * Math.max(-1, Math.min(k - 3, 9 - k, 1))));
  }),
);

// A picture of `shape`, in which `paint(put)` colours cells.
function bitmap([rows, columns], paint) {
  const image = new ImageData(columns, rows);
  paint((cell, [r, g, b], alpha = 255) => {
    const pixels = image.data, i = 4 * cell;
    pixels[i] = r, pixels[i + 1] = g, pixels[i + 2] = b, pixels[i + 3] = alpha;
  });
  const canvas = new OffscreenCanvas(columns, rows);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Where an event is on its canvas, as shares of the width and the height.
function within(event) {
  const box = event.target.getBoundingClientRect();
  return [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height]
    .map((share) => Math.max(0, Math.min(share, 0.999999)));
}
