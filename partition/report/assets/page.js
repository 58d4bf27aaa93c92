// The choice of a device. Only a click, a tap or the keyboard changes it, and the box always shows it.
const input = byId("device"), status = byId("status"), hint = status.textContent;
const arrays = await Promise.all(data.arrays.map(unpack));
const PACKED = ["owners", "owned", "haloMarks", "haloStarts", "haloSites", "x", "y", "starts", "ends"];
const canvases = document.querySelectorAll("canvas.map");
const views = data.pictures.map((picture, i) => {
  for (const key of PACKED) picture[key] = arrays[picture[key]];
  return ownerMap(canvases[i], picture, choose);
});
views.push(
  await trafficMatrix(byId("traffic"), data.matrix, choose),
  await peerTable(byId("peers"), data.peers),
  await layerTable(byId("received"), data.layers),
);
let chosen = -1;

function show(device, fault = "") {
  chosen = device;
  for (const view of views) view(device);
  byId("unchosen").hidden = device >= 0;
  status.classList.toggle("bad", Boolean(fault));
  status.textContent = fault || (device < 0 ? hint : `Device ${device}, on host ${hostOf(device)}.`);
}

function choose(device) {
  input.value = device < 0 ? "" : device;
  show(device);
}

input.oninput = () => {
  if (input.validity.valid) return show(input.value ? input.valueAsNumber : -1);
  show(-1, `There is no device ${input.value || "like that"}; give a number from 0 to ${data.devices - 1}.`);
};
byId("clear").onclick = () => choose(-1);
dark.onchange = () => show(chosen);
byId("maps").classList.toggle("few", canvases.length <= 3);
input.oninput(); // a browser may keep the box's number through a reload
document.body.dataset.ready = "true";
