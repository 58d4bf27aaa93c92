// The traffic matrix, and a device's tables. Each gives the function that shows a device.
async function trafficMatrix(canvas, { bins, most, sizes: packed }, choose) {
  const sizes = await unpackFloats(packed), step = WIDTH / bins;
  canvas.width = canvas.height = WIDTH;
  const context = canvas.getContext("2d");
  context.imageSmoothingEnabled = false;
  const first = (bin) => Math.ceil((bin * data.devices) / bins);
  const name = (bin) =>
    first(bin + 1) - first(bin) === 1 ? `device ${first(bin)}` : `devices ${first(bin)} to ${first(bin + 1) - 1}`;
  const every = bins <= 16 ? 1 : 2 ** Math.ceil(Math.log2(bins / 8));
  for (const [axis, edge] of [["sources", "top"], ["targets", "left"]]) {
    for (let bin = 0; bin < bins; bin += every) {
      const label = byId(axis).appendChild(document.createElement("span"));
      label.textContent = first(bin);
      label.style[edge] = `${(100 * (bin + 0.5)) / bins}%`;
    }
  }
  let chosen = -1, cursor = null;

  function draw() {
    context.clearRect(0, 0, WIDTH, WIDTH);
    if (chosen >= 0) {
      const at = Math.floor((chosen * bins) / data.devices) * step;
      context.fillStyle = "rgba(255, 200, 40, 0.3)";
      context.fillRect(at, 0, step, WIDTH);
      context.fillRect(0, at, WIDTH, step);
    }
    // The square root keeps small messages in sight.
    const blue = dark.matches ? [130, 180, 255] : [20, 60, 140];
    const cells = (put) => sizes.forEach((n, cell) => n && put(cell, blue, 25 + 230 * Math.sqrt(n / most)));
    context.drawImage(bitmap([bins, bins], cells), 0, 0, WIDTH, WIDTH);
    if (!cursor) return;
    const [column, row] = cursor, size = sizes[row * bins + column];
    context.lineWidth = 3;
    context.strokeStyle = `rgb(${ink()})`;
    context.strokeRect(column * step, row * step, step, step);
    byId("pair").textContent = `${name(row)} → ${name(column)}: ${size ? bytes(size) : "nothing"}`;
  }

  function point(event) {
    cursor = within(event).map((share) => Math.floor(share * bins));
    draw();
  }

  canvas.onpointermove = point;
  canvas.onclick = (event) => (point(event), choose(first(cursor[1])));
  canvas.onfocus = () => ((cursor ??= [0, 0]), draw());
  canvas.onkeydown = (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (event.key === "Enter") return choose(first(cursor[1]));
    if (!move) return;
    event.preventDefault();
    cursor = cursor.map((at, axis) => Math.max(0, Math.min(at + move[axis], bins - 1)));
    draw();
  };
  return (device) => ((chosen = device), draw());
}

function fillTable(table, title, rows) {
  const panel = table.parentNode.parentNode;
  panel.hidden = !title;
  panel.firstChild.textContent = title;
  table.replaceChildren();
  rows.forEach((cells, i) => {
    const row = table.insertRow();
    cells.forEach((text, j) => {
      const cell = row.appendChild(document.createElement(i && j ? "td" : "th"));
      cell.textContent = text;
      if (!(i && j)) cell.scope = i ? "row" : "col";
    });
  });
}

async function peerTable(table, packed) {
  const [sources, targets] = await Promise.all([packed.sources, packed.targets].map(unpack));
  const [sizes, ...totals] = await Promise.all([packed.sizes, packed.sent, packed.received].map(unpackFloats));
  return (device) => {
    if (device < 0) return fillTable(table, "", []);
    const peers = new Map(), whole = totals.map((each) => each[device]), rest = [...whole];
    [[sources, targets], [targets, sources]].forEach(([own, other], way) => {
      for (let i = -1; (i = own.indexOf(device, i + 1)) >= 0; ) {
        if (!peers.has(other[i])) peers.set(other[i], [0, 0]);
        peers.get(other[i])[way] = sizes[i];
        rest[way] -= sizes[i];
      }
    });
    const rows = [...peers].sort(([a, x], [b, y]) => y[0] + y[1] - x[0] - x[1] || a - b)
      .map(([peer, both]) => [`device ${peer}`, `${hostOf(peer)}`, ...both.map(bytes)]);
    if (rest.some((size, way) => size > 1e-4 * whole[way])) rows.push(["smaller messages", "", ...rest.map(bytes)]);
    if (packed.spread) rows.push(["all, in sums etc.", "", bytes(packed.spread), bytes(packed.spread)]);
    rows.push(["total", "", ...whole.map((size) => bytes(size + packed.spread))]);
    fillTable(table, `Device ${device}'s peers in a step`, [["peer", "host", "to it", "from it"], ...rows]);
  };
}

async function layerTable(table, { rows, arrays: packed }) {
  const arrays = await Promise.all(packed.map(unpackFloats));
  return (device) => {
    if (device < 0) return fillTable(table, "", []);
    const size = ({ own, even }) => bytes(even + (arrays[own]?.[device] ?? 0));
    const lines = rows.map(([name, ...both]) => [name, ...both.map(size)]);
    fillTable(table, `What device ${device} receives, by layer`, [["layer", "halo", "other traffic"], ...lines]);
  };
}

const hostOf = (device) => Math.floor(device / data.perHost);
