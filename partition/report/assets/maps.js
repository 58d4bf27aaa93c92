// The maps of owners. A drawing knows its geometry: `all()` paints every site, `paint(marks, colour)`
// some of a halo, `own(device)` a part, and `at(x, y)` gives the owner there.
const LEAST = 5; // pixels of a halo's mark

function cellDrawing(context, picture, width, height) {
  const { shape, markShape, owners } = picture;
  const base = bitmap(shape, (put) => owners.forEach((d, cell) => d < 0 || put(cell, colours[d])));

  // Cells as rectangles of the canvas, on whole pixels so that no seams show.
  function fill(cells, [rows, columns], colour, least) {
    context.fillStyle = `rgb(${colour})`;
    return Array.from(cells, (cell) => {
      const row = Math.floor(cell / columns), column = cell % columns;
      const [x0, y0, x1, y1] = [column / columns, row / rows, (column + 1) / columns, (row + 1) / rows]
        .map((share, i) => Math.round(share * (i % 2 ? height : width)));
      const wide = Math.max(x1 - x0, least), high = Math.max(y1 - y0, least);
      context.fillRect((x0 + x1 - wide) >> 1, (y0 + y1 - high) >> 1, wide, high);
      return [x0, y0, x1, y1];
    });
  }

  return {
    all: () => context.drawImage(base, 0, 0, width, height),
    shade(marks) {
      if (picture.kind === "strip") {
        context.globalAlpha = 0.45;
        fill(new Set(marks), markShape, ink(), 2);
        context.globalAlpha = 1;
      } else {
        const shaded = bitmap(markShape, (put) => marks.forEach((cell) => put(cell, [0, 0, 0], 55)));
        context.drawImage(shaded, 0, 0, width, height);
      }
    },
    paint: (marks, colour) => fill(marks, markShape, colour, picture.kind === "strip" ? LEAST + 1 : 1),
    own: (cells, colour) => fill(cells, shape, colour, 1),
    at: (x, y) => owners[Math.floor(y * shape[0]) * shape[1] + Math.floor(x * shape[1])],
  };
}

function graphDrawing(context, { owners, starts, ends, extent, ...places }, width, height) {
  const radius = Math.min(Math.max(0.3 * Math.sqrt((width * height) / owners.length), 1.6), 9);
  const scale = Math.min((width - 24) / (extent[0] || 1), (height - 24) / (extent[1] || 1));
  const [x, y] = [[places.x, width, 0], [places.y, height, 1]].map(([along, size, axis]) =>
    Float32Array.from(along, (place) => size / 2 + (place - extent[axis] / 2) * scale));

  function dots(pen, marks, colourOf, size) {
    return Array.from(marks, (mark) => {
      pen.fillStyle = `rgb(${colourOf(mark)})`;
      pen.beginPath();
      pen.arc(x[mark], y[mark], size, 0, 2 * Math.PI);
      pen.fill();
      return [x[mark] - size, y[mark] - size, x[mark] + size, y[mark] + size].map(Math.round);
    });
  }

  const base = new OffscreenCanvas(width, height), pen = base.getContext("2d");
  // Long lines pile up, so they are fainter the more of the picture they would cover.
  const length = starts.reduce((sum, a, i) => sum + Math.hypot(x[a] - x[ends[i]], y[a] - y[ends[i]]), 0);
  pen.strokeStyle = `rgba(128, 134, 146, ${Math.min(0.7, Math.max((0.3 * width * height) / length, 0.02))})`;
  pen.lineWidth = 1.2;
  starts.forEach((a, i) => {
    pen.beginPath();
    pen.moveTo(x[a], y[a]);
    pen.lineTo(x[ends[i]], y[ends[i]]);
    pen.stroke();
  });
  dots(pen, owners.keys(), (mark) => colours[owners[mark]], radius);

  return {
    all: () => context.drawImage(base, 0, 0),
    shade: (marks) => dots(context, new Set(marks), () => "0, 0, 0, 0.25", radius),
    paint: (marks, colour) => dots(context, marks, () => colour, Math.max(radius, LEAST / 2)),
    own: (marks, colour) => dots(context, marks, () => colour, radius),
    at(across, down) {
      const far = (mark) => Math.hypot(x[mark] - across * width, y[mark] - down * height);
      const nearest = owners.reduce((best, _, mark) => (far(mark) < far(best) ? mark : best), 0);
      return far(nearest) < 40 ? owners[nearest] : -1;
    },
  };
}

// A small part is shown again, magnified, in the far corner.
function magnify(canvas, boxes) {
  const { width, height } = canvas, context = canvas.getContext("2d");
  const [x0, y0, x1, y1] = [Math.min, Math.min, Math.max, Math.max].map((pick, i) =>
    boxes.reduce((best, box) => pick(best, box[i]), boxes[0][i]));
  const side = Math.max(x1 - x0, y1 - y0) + 12, size = Math.min(width, height) * 0.45;
  if (side > size / 4) return;
  const from = [(x0 + x1 - side) >> 1, (y0 + y1 - side) >> 1, side, side];
  const to = [x0 > width / 2 ? 2 : width - size - 2, y0 > height / 2 ? 2 : height - size - 2, size, size];
  context.clearRect(...to);
  context.drawImage(canvas, ...from, ...to);
  context.lineWidth = 2;
  context.strokeStyle = `rgb(${ink()})`;
  for (const box of [from, to]) context.strokeRect(...box);
}

// Gives the function that shows a device, or with -1 all of them.
function ownerMap(canvas, picture, choose) {
  const { owners, owned, haloMarks, haloStarts, haloSites, gathered, kind } = picture;
  const width = (canvas.width = WIDTH);
  const height = (canvas.height = Math.round(WIDTH / Math.min(Math.max(picture.aspect, 0.8), 8)));
  const context = canvas.getContext("2d"), caption = canvas.nextSibling;
  context.imageSmoothingEnabled = false;
  canvas.parentNode.classList.add(kind);
  const drawing = (kind === "graph" ? graphDrawing : cellDrawing)(context, picture, width, height);
  const ownerAt = (event) => drawing.at(...within(event));
  canvas.onclick = (event) => ownerAt(event) < 0 || choose(ownerAt(event));
  canvas.onpointermove = (event) => (canvas.title = ownerAt(event) < 0 ? "" : `device ${ownerAt(event)}`);

  return (device) => {
    context.clearRect(0, 0, width, height);
    context.globalAlpha = device < 0 || gathered ? 1 : 0.25;
    drawing.all();
    context.globalAlpha = 1;
    caption.textContent = "";
    if (device < 0) return drawing.shade(haloMarks);
    if (gathered) {
      context.globalCompositeOperation = "source-in";
      context.fillStyle = `rgb(${ink()})`;
      context.fillRect(0, 0, width, height);
      context.globalCompositeOperation = "source-over";
    }
    const mine = [];
    for (let cell = -1; (cell = owners.indexOf(device, cell + 1)) >= 0; ) mine.push(cell);
    const halo = () => drawing.paint(haloMarks.subarray(haloStarts[device], haloStarts[device + 1]), ink());
    const boxes = [...halo(), ...drawing.own(mine, colours[device])];
    // On a long line, a halo shares its cell with the part.
    if (kind === "strip" && picture.groups === 1 && picture.shape[1] * LEAST > width) halo();
    if (mine.length && kind !== "strip") magnify(canvas, boxes);
    const fetched = gathered ? "all the rest" : number(haloSites[device]);
    caption.textContent = `owns ${number(owned[device] / picture.groups)} sites, fetches ${fetched}`;
  };
}
